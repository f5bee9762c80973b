"""Says how two answers to pictures compare, and which pictures show a difference in fitting."""

from typing import Any

from enginesmith.core.signature import Signature
from enginesmith.tasks.comparing import TaskComparer
from enginesmith.tasks.pictures.varied import as_sent, varied_pictures


class PictureComparer(TaskComparer):
    # Libraries round a resized pixel in different ways.
    least_tolerance = 0.01
    vectors = ("embedding",)
    preparation_fields = ("pictures",)

    def varied_requests(self, signature: Signature) -> list[dict[str, Any]]:
        if any(not one.optional and one.name not in signature.images for one in signature.inputs):
            return []
        files = map(as_sent, varied_pictures())
        return [{"inputs": dict.fromkeys(signature.images, file)} for file in files]
