"""Says how two answers to texts compare, and which texts show a difference in preparation."""

from collections.abc import Iterator
from typing import Any

from enginesmith.core.compatibility import Change
from enginesmith.core.signature import Signature
from enginesmith.tasks.comparing import TaskComparer
from enginesmith.tasks.text.spec import EMBEDDING, FAMILY, TEXT_INPUT, takes_text
from enginesmith.tasks.text.varied import varied_texts


class TextComparer(TaskComparer):
    vectors = (EMBEDDING,)

    def varied_requests(self, signature: Signature) -> list[dict[str, Any]]:
        text = FAMILY.stored(signature)
        short, long = varied_texts(are_pairs=text.task == "rerank")
        plain = [{"inputs": {TEXT_INPUT: texts}} for texts in (short, long)]
        prompted = {"inputs": {TEXT_INPUT: short[:2]}}
        return [*plain, *(prompted | {"prompt_name": name} for name in text.prompts)]

    def changes(self, old: Signature, new: Signature) -> Iterator[Change]:
        if not takes_text(new):
            yield Change("It no longer takes text.")
            return
        was, now = FAMILY.stored(old), FAMILY.stored(new)
        if was.task != now.task:
            yield Change(f"Its task was {was.task}, and is {now.task}.")
        elif was.activation != now.activation:
            activations = f"Its activation was {was.activation}, and is {now.activation}"
            yield Change(f"{activations}, so /v1 and /tei give scores on another scale.")
        for name, prompt in was.prompts.items():
            if name not in now.prompts:
                yield Change(f"The prompt '{name}' is gone.")
            elif now.prompts[name] != prompt:
                yield Change(f"The prompt '{name}' has another text.", breaking=False)
