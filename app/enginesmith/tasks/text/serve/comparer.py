"""Says how two answers to texts compare, and which texts show a difference in preparation."""

from typing import Any

from enginesmith.core.signature import Signature
from enginesmith.tasks.comparing import TaskComparer
from enginesmith.tasks.text.spec import EMBEDDING, FAMILY, TEXT_INPUT

# Tokenizers differ in letter case, accents, digits, spaces, other scripts and unknown words.
_TEXTS = (
    "A small cat sat on the road.",
    "How long does it take to bake a loaf of rye bread?",
    "Maria Okafor left Siemens in Berlin for the United Nations in New York.",
    "THE SERVICE WAS SLOW, and the food wasn't good either!",
    "Order no. 48213 costs $1,299.50 and ships on 2024-03-07.",
    "Crème brûlée à São Paulo, Grüße aus Köln",
    "Быстрая собака. 今天天气很好。 مرحبا 🐈",
    "def add(a, b):\n\treturn a  +  b",
    "dog",
)
# It shows where each version cuts a text. No two of its sentences are alike.
_LONG_TEXT = " ".join(f"{_TEXTS[n % 5]} ({n})" for n in range(48))


class TextComparer(TaskComparer):
    vectors = (EMBEDDING,)

    def varied_requests(self, signature: Signature) -> list[dict[str, Any]]:
        texts: list[Any] = [*_TEXTS, _LONG_TEXT]
        if FAMILY.stored(signature).task == "rerank":
            texts = [[_TEXTS[n // 2], text] for n, text in enumerate(texts)]
        return [{"inputs": {TEXT_INPUT: some}} for some in (texts[:-1], texts[-1:])]
