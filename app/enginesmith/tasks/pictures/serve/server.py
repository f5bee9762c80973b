"""Serves a model with image inputs: fits each picture, and reports where it went."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import groupby

import numpy as np

from enginesmith.core.errors import TooLarge
from enginesmith.core.tensors import FREE, Array, Arrays
from enginesmith.system.threads import off_loop_if
from enginesmith.tasks.pictures.serve.comparer import PictureComparer
from enginesmith.tasks.pictures.serve.decoding import read_pictures
from enginesmith.tasks.pictures.serve.fitting import Placement
from enginesmith.tasks.serving import (
    File,
    Inputs,
    JpegDecoder,
    Prepared,
    SentInput,
    TaskAnswer,
    TaskRequest,
    TaskServer,
)

# Both by input.
Pictures = dict[str, Sequence[File]]
Placements = dict[str, list[Placement]]


class PictureServer(TaskServer):
    comparer = PictureComparer()

    async def prepare(self, request: TaskRequest, jpegs: JpegDecoder | None) -> Prepared:
        inputs, placements = await self.fit_pictures(request, jpegs)
        return Prepared(inputs, request.outputs, partial(report_pictures, placements))

    async def fit_pictures(
        self, request: TaskRequest, jpegs: JpegDecoder | None
    ) -> tuple[Inputs, Placements]:
        """Returns the engine's inputs, and where each picture lies in them."""
        arrays, pictures = await off_loop_if(request.is_large, self._read, request.inputs)
        if not pictures:
            return arrays, {}
        request.hold(self._pixel_bytes(pictures))
        most, placements = self.model.settings.max_image_pixels, {}
        for name, files in pictures.items():
            image = self.signature.images[name]
            rows, placed = await read_pictures(name, files, image, most, request.deadline, jpegs)
            if len(files) > 1 and self.can_run_apart():
                parts = _parts(rows, placed, self.signature.shares_runs)
                return [{name: part} for part in parts], {name: placed}
            arrays[name], placements[name] = _one_tensor(rows, placed, image.fill)
        return arrays, placements

    def can_run_apart(self) -> bool:
        """Tells whether each picture has a row of its own, of one shape, in every output."""
        signature = self.signature
        if len(signature.inputs) > 1 or any(FREE in spec.shape[1:] for spec in signature.outputs):
            return False
        return self.has_a_row_for_each_picture()

    def has_a_row_for_each_picture(self) -> bool:
        tensors = (*self.signature.inputs, *self.signature.outputs)
        return self.signature.batches_first_axis or all(s.shape[:1] == (1,) for s in tensors)

    def _read(self, inputs: Mapping[str, SentInput]) -> tuple[Arrays, Pictures]:
        images, known = self.signature.images, {spec.name for spec in self.signature.inputs}
        pictures = {
            name: files
            for name, sent in inputs.items()
            if name in images or (name not in known and sent.may_have_any_name)
            if (files := sent.files(name, True))
        }
        if len(pictures) == len(images) == 1:
            (given,), (name,) = pictures, images
            if name not in inputs:
                inputs = {name if key == given else key: sent for key, sent in inputs.items()}
                pictures = {name: pictures[given]}
        return self.read_tensors(inputs, apart_from=pictures), pictures

    def _pixel_bytes(self, pictures: Pictures) -> int:
        limit, size = self.model.settings.max_request_bytes, 0
        for name, files in pictures.items():
            image = self.signature.images[name]
            size += len(files) * image.height * image.width * image.depth
        if size > limit:
            raise TooLarge(
                f"These pictures take {size} bytes, over the limit of {limit} "
                "(ENGINESMITH_MAX_REQUEST_BYTES). Send fewer at a time."
            )
        return size


async def report_pictures(placements: Placements, answer: TaskAnswer) -> None:
    """Adds the field `pictures`, unless the request sent only pixels."""
    if placements:
        answer.fields["pictures"] = [
            placement.describe() | {"input": name} if len(placements) > 1 else placement.describe()
            for name, placed in placements.items()
            for placement in placed
        ]


def _parts(rows: Array, placements: list[Placement], is_batchable: bool) -> list[Array]:
    """Splits the rows into runs. Neighbours of one size stay together, if the engine batches."""
    parts, start = [], 0
    sizes = [(one.canvas, is_batchable or row) for row, one in enumerate(placements)]
    for ((width, height), _), alike in groupby(sizes):
        end = start + len(list(alike))
        parts.append(np.ascontiguousarray(rows[start:end, :height, :width]))
        start = end
    return parts


def _one_tensor(
    rows: Array, placements: list[Placement], fill: int
) -> tuple[Array, list[Placement]]:
    """Pads the smaller pictures at their right and bottom, to the size of the largest."""
    width, height = (max(one.canvas[axis] for one in placements) for axis in (0, 1))
    rows = np.ascontiguousarray(rows[:, :height, :width])
    for row, placement in zip(rows, placements, strict=True):
        row[placement.canvas[1] :] = row[:, placement.canvas[0] :] = fill
    return rows, [Placement(p.picture, p.scaled, (width, height), p.offset) for p in placements]


SERVER = PictureServer
