"""Finds the picture settings that releases up to 0.2.0 misread in a model's own files."""

from collections.abc import Iterator

from enginesmith.core.signature import ImageInput, Signature
from enginesmith.core.tensors import FREE
from enginesmith.doctor.graph.outline import Outline

_FIX = "Upload its folder or repository again with enginesmith upload, which now reads that."


def picture_misreadings(stored: Signature, upload: Outline) -> Iterator[tuple[str, str]]:
    """Yields each cause with its fix. Only the graph is stored, so the library is told by that."""
    for name, image in stored.images.items():
        if cause := _cause(name, image, upload):
            yield f"Pictures for input '{name}' {cause}. Its answers may differ.", _FIX


def _cause(name: str, image: ImageInput, upload: Outline) -> str | None:
    graph = upload.model.graph
    modules = {weight.name.partition(".")[0] for weight in graph.initializer}
    gives_depth = any(value.name == "predicted_depth" for value in graph.output)
    if image.fit == "crop" and "deit" in modules:
        return "keep their proportions, where DeiT stretches them before the crop"
    if image.fit == "resize" and gives_depth and FREE in (upload.shape(name) or ())[2:]:
        return "are stretched, where most depth models keep their proportions"
    if image.fit == "limit" and image.multiple_of == 16 and "vit" in modules:
        return "get the nearest multiple of 16, where YOLOS takes the one below"
    # The fraction was written with six digits, and the size that comes of it is rounded down.
    if image.fit == "crop" and 0 < -(image.height / image.crop_fraction) % 1 < 1e-3:
        return "are scaled to one pixel less than in the library"
    return None
