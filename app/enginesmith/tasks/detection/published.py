"""Reads a detector's layout, classes and picture settings from the files of transformers."""

from collections.abc import Iterator

from enginesmith.tasks.pictures import published as pictures
from enginesmith.tasks.published import Choice, PublishedModel, architecture

# Their shapes are alike, and only the first three have a class for "no object".
_BOXES = dict.fromkeys(("Detr", "TableTransformer", "Yolos"), "detr") | dict.fromkeys(
    ("ConditionalDetr", "DabDetr", "DeformableDetr", "Deta", "DFine", "RTDetr", "RTDetrV2"),
    "detr_sigmoid",
)


def task_of(model: PublishedModel) -> str | None:
    return "detect" if architecture(model.config).endswith("ForObjectDetection") else None


def choices(model: PublishedModel, task: str | None) -> Iterator[Choice]:
    if task != "detect":
        return
    yield from pictures.choices(model, task)
    boxes = _BOXES.get(architecture(model.config).removesuffix("ForObjectDetection"))
    if boxes and {"logits", "pred_boxes"} <= model.outputs:
        yield Choice.of("boxes", boxes, model.config_path)
    yield from model.labels()
