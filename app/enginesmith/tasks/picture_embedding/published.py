"""Tells from the files of transformers and timm that a model embeds pictures, and how."""

from collections.abc import Iterator

from enginesmith.tasks.picture_embedding.spec import VECTOR_OUTPUTS
from enginesmith.tasks.pictures import published as pictures
from enginesmith.tasks.published import Choice, PublishedModel, unservable

# Their pooled output is the first token of their hidden states, which an export may stop at.
_POOLED_BY_FIRST_TOKEN = ("dinov2", "dinov2_with_registers", "dinov3_vit")


def task_of(model: PublishedModel) -> str | None:
    if not _takes_only_pictures(model):
        return None
    is_headless = "pretrained_cfg" in model.config and model.config.get("num_classes") == 0
    has_vectors = not model.outputs.isdisjoint(VECTOR_OUTPUTS) or _needs_first_token(model)
    is_embedder = is_headless or (has_vectors and "logits" not in model.outputs)
    return "embed" if is_embedder and any(pictures.choices(model, None)) else None


def choices(model: PublishedModel, task: str | None) -> Iterator[Choice]:
    if task != "embed" or not _takes_only_pictures(model):
        return
    if not (settings := list(pictures.choices(model, task))):
        raise unservable("No file says how the model's pictures are prepared. State --image.")
    yield from settings
    if model.config.get("model_type") == "clip" and "image_embeds" not in model.outputs:
        raise unservable(
            f"{model.graph} has no output image_embeds, so its vectors would not match those of "
            "CLIP's texts. Export CLIPVisionModelWithProjection, or use --task none."
        )
    if _needs_first_token(model):
        yield Choice.of("pooling", "cls", model.config_path)


def _takes_only_pictures(model: PublishedModel) -> bool:
    return [len(shape) for shape in model.inputs.values()] == [4]


def _needs_first_token(model: PublishedModel) -> bool:
    is_known = model.config.get("model_type") in _POOLED_BY_FIRST_TOKEN
    return is_known and model.outputs == {"last_hidden_state"}
