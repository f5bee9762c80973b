"""Serves a detector: answers each picture with labelled boxes."""

from enginesmith.core.errors import InvalidInput
from enginesmith.core.tensors import FREE
from enginesmith.tasks.detection.serve.boxes import CANDIDATES, BoxFilter, detect
from enginesmith.tasks.detection.serve.comparer import DetectionComparer
from enginesmith.tasks.detection.spec import FAMILY, MASK_WEIGHTS
from enginesmith.tasks.pictures.serve.fitting import Placement
from enginesmith.tasks.pictures.serve.server import PictureServer, report_pictures
from enginesmith.tasks.serving import (
    Inputs,
    JpegDecoder,
    Prepared,
    ServedModel,
    TaskAnswer,
    TaskRequest,
)
from enginesmith.verification.detections import PROTOTYPES


class DetectorServer(PictureServer):
    comparer = DetectionComparer()

    def __init__(self, model: ServedModel) -> None:
        super().__init__(model)
        self._detector = FAMILY.stored(model.signature)
        (self._input,) = model.signature.images
        names = [spec.name for spec in model.signature.outputs]
        self._candidates = [name for name in names if name in CANDIDATES]
        # Prototypes take megabytes, which is past what a gRPC client accepts by default.
        self._shown = [name for name in names if name not in (PROTOTYPES, MASK_WEIGHTS)]

    async def prepare(self, request: TaskRequest, jpegs: JpegDecoder | None) -> Prepared:
        if request.is_for_tensors:
            if request.parameters:
                message = "threshold and iou answer in JSON. Drop them, or the header for .npz."
                raise InvalidInput(message, "invalid_request")
            return await super().prepare(request, jpegs)
        inputs, placements = await self.fit_pictures(request, jpegs)
        wanted, asked = BoxFilter(**request.parameters, top_k=request.top_k), request.outputs

        async def finish(answer: TaskAnswer) -> None:
            await report_pictures(placements, answer)
            outputs = answer.outputs
            placed = placements.get(self._input) or _as_sent(inputs, self._input)
            answer.fields["detections"] = await detect(self._detector, outputs, placed, wanted)
            answer.outputs = {name: outputs[name] for name in asked or self._shown}
            answer.is_interpreted = True

        return Prepared(inputs, asked and [*asked, *self._candidates], finish)

    def has_a_row_for_each_picture(self) -> bool:
        return self.signature.inputs[0].shape[0] in (1, FREE)


def _as_sent(inputs: Inputs, name: str) -> list[Placement]:
    """Places pictures that came as pixels, and so were not fitted."""
    assert isinstance(inputs, dict)
    count, height, width, _ = inputs[name].shape
    size = (width, height)
    return [Placement(size, size, size)] * count


SERVER = DetectorServer
