"""Runs the detectors of transformers."""

from collections.abc import Iterator, Mapping
from typing import Any

import transformers
from PIL import Image

from enginesmith.tasks.exporting import Checkpoint, Example, LibraryModel
from enginesmith.tasks.pictures.library import TransformersPictures, picture_input
from enginesmith.tasks.pictures.varied import as_sent, varied_pictures
from enginesmith.tasks.published import PublishedModel

_MOST_BOXES = 8
# Detectors are slow on a CPU. The first pictures are wide, tall and square.
_PICTURES = 3


def load(checkpoint: Checkpoint) -> LibraryModel | None:
    if not checkpoint.architecture.endswith("ForObjectDetection") or checkpoint.tower:
        return None
    return _Detector(checkpoint, transformers.AutoModelForObjectDetection)


class _Detector(TransformersPictures):
    task, outputs = "detect", ("logits", "pred_boxes")
    overridden_by = ("image", "boxes")

    def examples(self, model: PublishedModel, options: Mapping[str, str]) -> Iterator[Example]:
        for picture in varied_pictures()[:_PICTURES]:
            found = self._detect(picture)
            # A drawing holds no real object, so the threshold goes where the scores leave room.
            scores = [*(one["score"] for one in found), 0.0][: _MOST_BOXES + 1]
            count = max(range(1, len(scores)), key=lambda n: scores[n - 1] - scores[n], default=0)
            threshold = (scores[count - 1] + scores[count]) / 2
            request = {"inputs": {picture_input(model): as_sent(picture)}, "threshold": threshold}
            yield {"request": request, "reply": {"detections": [found[:count]]}}

    def _detect(self, picture: Image.Image) -> list[dict[str, Any]]:
        """Returns the boxes best first, cut to the picture as serving does."""
        outputs = self.model(pixel_values=self.pixels(picture))
        (found,) = self.processor.post_process_object_detection(
            outputs, threshold=0.0, target_sizes=[picture.size[::-1]]
        )
        boxes = found["boxes"].clamp(min=0).minimum(found["boxes"].new_tensor(picture.size * 2))
        rows = zip(found["labels"].tolist(), found["scores"].tolist(), boxes.tolist(), strict=True)
        return [
            {"index": index, "score": score, "box": box}
            for index, score, box in sorted(rows, key=lambda row: -row[1])
            if box[2] > box[0] and box[3] > box[1]
        ]
