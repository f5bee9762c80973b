"""Says how two answers to texts compare, and which texts show a difference in preparation."""

from typing import Any

from enginesmith.core.signature import Signature
from enginesmith.tasks.comparing import TaskComparer
from enginesmith.tasks.text.spec import EMBEDDING, FAMILY, TEXT_INPUT
from enginesmith.tasks.text.varied import varied_texts


class TextComparer(TaskComparer):
    vectors = (EMBEDDING,)

    def varied_requests(self, signature: Signature) -> list[dict[str, Any]]:
        requests = varied_texts(are_pairs=FAMILY.stored(signature).task == "rerank")
        return [{"inputs": {TEXT_INPUT: texts}} for texts in requests]
