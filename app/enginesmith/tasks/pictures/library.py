"""Runs picture classifiers and encoders in timm and transformers."""

import json
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import timm
import torch
import transformers
from PIL import Image

from enginesmith.core.options.values import parse_switch
from enginesmith.tasks.exporting import (
    Checkpoint,
    Example,
    Graph,
    LibraryModel,
    Tensor,
    example,
    scores_output,
    unexportable,
)
from enginesmith.tasks.pictures.varied import as_sent, varied_pictures
from enginesmith.tasks.published import PublishedModel

_PIXELS, _VECTORS = "pixel_values", "image_embeds"


def load(checkpoint: Checkpoint) -> LibraryModel | None:
    kind = checkpoint.architecture
    if not checkpoint.takes_pictures:
        return None
    if checkpoint.modules:
        raise unexportable("It takes pictures, and sentence-transformers is exported for text.")
    if "pretrained_cfg" in checkpoint.config and not kind:
        return _Timm(checkpoint)
    if kind.endswith("VisionModelWithProjection"):
        return _Encoder(checkpoint, getattr(transformers, kind))
    if checkpoint.tower or checkpoint.task == "embed" or kind.endswith("Model"):
        return _Encoder(checkpoint, transformers.AutoModel)
    if "ForImageClassification" in kind:
        return TransformersPictures(checkpoint, transformers.AutoModelForImageClassification)
    return None


def picture_input(model: PublishedModel) -> str:
    return next(name for name, shape in model.inputs.items() if len(shape) == 4)


class _Pictures(LibraryModel):
    overridden_by: tuple[str, ...] = ("image", "pooling", "truncate_dim")
    outputs: tuple[str, ...] = ("logits",)
    model: Any

    @abstractmethod
    def pixels(self, picture: Image.Image) -> Tensor:
        """Prepares one picture, as a batch."""

    @abstractmethod
    def run(self, pixels: Tensor) -> list[Tensor]: ...

    def graph(self) -> Graph:
        wide, tall = map(self.pixels, varied_pictures()[:2])
        axes = {0: "batch"} | ({} if wide.shape == tall.shape else {2: "height", 3: "width"})
        inputs = {_PIXELS: torch.cat([wide, wide])}
        return Graph(self.model, lambda given: self.run(given[_PIXELS]), inputs, self.outputs, axes)

    def examples(self, model: PublishedModel, options: Mapping[str, str]) -> Iterator[Example]:
        output = "embedding" if self.task == "embed" else scores_output(model)
        is_unit = self.task == "embed" and parse_switch("normalize", options.get("normalize", True))
        for picture in varied_pictures():
            (right,) = self.run(self.pixels(picture))
            right = torch.nn.functional.normalize(right) if is_unit else right
            yield example({picture_input(model): as_sent(picture)}, output, right)


class _Timm(_Pictures):
    library = "timm"

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._config = checkpoint.config
        self.model = timm.create_model(f"local-dir:{checkpoint.folder}", pretrained=True).eval()
        if checkpoint.task == "embed" or not self.model.num_classes:
            self.task, self.outputs = "embed", (_VECTORS,)
            self.model.reset_classifier(0)
        self._settings = timm.data.resolve_model_data_config(self.model)
        self._transform = timm.data.create_transform(**self._settings)

    def pixels(self, picture: Image.Image) -> Tensor:
        is_grey = self._settings["input_size"][0] == 1
        return self._transform(picture.convert("L") if is_grey else picture)[None]

    def run(self, pixels: Tensor) -> list[Tensor]:
        return [self.model(pixels)]

    def save_settings(self, folder: Path) -> None:
        config = self._config | {"pretrained_cfg": self._config["pretrained_cfg"] | self._settings}
        # Its files name ImageNet's classes only by the tag, such as a1_in1k.
        is_imagenet = config["pretrained_cfg"].get("tag", "").endswith("in1k")
        if is_imagenet and self.model.num_classes == 1000 and "label_names" not in config:
            names = timm.data.ImageNetInfo().index_to_description
            config["label_names"] = [names(index) for index in range(1000)]
        (folder / "config.json").write_text(json.dumps(config))


class TransformersPictures(_Pictures):
    """A model of transformers, with its image processor."""

    def __init__(self, checkpoint: Checkpoint, kind: Any) -> None:
        self.processor = checkpoint.load(transformers.AutoImageProcessor)
        self.model, self.has_pooler = checkpoint.load_model(kind)

    def pixels(self, picture: Image.Image) -> Tensor:
        return self.processor(picture, return_tensors="pt")[_PIXELS]

    def run(self, pixels: Tensor) -> list[Tensor]:
        outputs = self.model(pixel_values=pixels)
        return [outputs[name] for name in self.outputs]

    def save_settings(self, folder: Path) -> None:
        self.processor.save_pretrained(folder)


class _Encoder(TransformersPictures):
    task, outputs = "embed", (_VECTORS,)

    def run(self, pixels: Tensor) -> list[Tensor]:
        outputs = getattr(self.model, "get_image_features", self.model)(pixel_values=pixels)
        if _VECTORS in outputs:
            return [outputs[_VECTORS]]
        if self.has_pooler and "pooler_output" in outputs:
            return [outputs["pooler_output"].flatten(1)]
        if not hasattr(getattr(self.model, "embeddings", None), "cls_token"):
            raise unexportable("It gives no vector for a whole picture, and has no class token.")
        return [outputs["last_hidden_state"][:, 0]]
