"""The pictures of one request: their pixels on the way in, and what its reply says of them."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from enginesmith.api.inference.endpoint import Endpoint
from enginesmith.core.errors import InvalidInput, TooLarge
from enginesmith.core.labels import is_classifier
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import FREE, Array, Arrays
from enginesmith.system.settings import Settings
from enginesmith.tasks.detection.serve.boxes import CANDIDATES, BoxFilter, detect
from enginesmith.tasks.pictures.serve.decoding import PictureFile, read_pictures
from enginesmith.tasks.pictures.serve.fitting import Placement

# By input.
Pictures = dict[str, Sequence[PictureFile]]


class PictureReader:
    def __init__(
        self, settings: Settings, hold: Callable[[int], None], deadline: float, wanted: BoxFilter
    ) -> None:
        """`hold` counts bytes against the memory budget until the request ends."""
        self._settings, self._hold, self._deadline, self._wanted = settings, hold, deadline, wanted
        self._placements: dict[str, list[Placement]] = {}
        self._arrays: Arrays = {}
        self._tries_gpu = True

    async def read(
        self, arrays: Arrays, pictures: Pictures, signature: Signature, endpoint: Endpoint | None
    ) -> Arrays | list[Arrays]:
        """`arrays` with the pictures' pixels, as `infer` wants them from `read_inputs`."""
        self._wanted.check(signature.detector)
        self._placements, self._arrays = {}, arrays
        if not pictures:
            return arrays
        images, limit = signature.images, self._settings.max_request_bytes
        size = sum(
            len(p) * images[n].height * images[n].width * images[n].depth
            for n, p in pictures.items()
        )
        if size > limit:
            raise TooLarge(
                f"These pictures take {size} bytes, over the limit of {limit} "
                "(ENGINESMITH_MAX_REQUEST_BYTES). Send fewer at a time."
            )
        self._hold(size)
        gpu = None
        if self._tries_gpu and endpoint and (runner := endpoint.least_busy()).decodes_jpegs:
            # Once only, as one of these files may be what ended the runner.
            gpu, self._tries_gpu = runner, False
        arrays, most = dict(arrays), self._settings.max_image_pixels
        for name, files in pictures.items():
            image = images[name]
            rows, placements = await read_pictures(name, files, image, most, self._deadline, gpu)
            self._placements[name] = placements
            if len(files) > 1 and _can_run_apart(signature):
                return [{name: part} for part in _parts(rows, placements, signature.batchable)]
            arrays[name], self._placements[name] = _one_tensor(rows, placements, image.fill)
        return arrays

    def fitted(self) -> list[dict[str, object]]:
        several = len(self._placements) > 1
        return [
            placement.describe() | ({"input": name} if several else {})
            for name, placements in self._placements.items()
            for placement in placements
        ]

    async def describe(self, signature: Signature, outputs: Arrays) -> dict[str, object]:
        """The reply's `pictures` and `detections`, where it has them."""
        fields: dict[str, object] = {"pictures": self.fitted()} if self._placements else {}
        if signature.detector and all(name in outputs for name in CANDIDATES):
            (name,) = signature.images
            if (placements := self._placements.get(name)) is None:
                count, height, width, _ = self._arrays[name].shape
                size = (width, height)
                placements = [Placement(size, size, size)] * count
            fields["detections"] = await detect(
                signature.detector, outputs, placements, self._wanted
            )
        return fields


def json_pictures(name: str, value: Any, signature: Signature) -> list[str] | None:
    """Where `value` is {"b64": ...} or a list of those."""
    items = value if isinstance(value, list) and value else [value]
    if not isinstance(items[0], dict) or "b64" not in items[0]:
        if name in signature.images and isinstance(items[0], str):
            raise _not_b64(name)
        return None
    if name not in signature.images:
        raise not_an_image(name, signature)
    if not all(isinstance(one, dict) and isinstance(one.get("b64"), str) for one in items):
        raise _not_b64(name)
    return [one["b64"] for one in items]


def not_an_image(name: str, signature: Signature) -> InvalidInput:
    """A crop is advised only for a classifier, as it would lose part of any other answer."""
    upload, rebuild = "-F image=imagenet", '{"image": "imagenet"}'
    if not is_classifier(signature.outputs):
        settings = '{"fit": "letterbox"}'
        upload = f"-F task=detect for a detector, or else -F 'image={settings}' and your model's "
        upload, rebuild = f"{upload}size, mean and std", "the same options"
    return InvalidInput(
        f"'{name[:80]}' is a picture, but the model has no such image input. Declare it: upload "
        f"with {upload}, or send {rebuild} to POST /models/NAME/versions/VERSION/builds. "
        "Or send the tensor as .npy.",
        "not_an_image_input",
        input=name[:80],
    )


def _not_b64(name: str) -> InvalidInput:
    message = f'Input \'{name}\' takes a picture as {{"b64": "BASE64"}}, or a list of those.'
    return InvalidInput(message, "invalid_image", input=name)


def _can_run_apart(signature: Signature) -> bool:
    """Each picture has a row of its own, of one shape, in every output."""
    if len(signature.inputs) > 1 or any(FREE in spec.shape[1:] for spec in signature.outputs):
        return False
    if signature.detector:
        return signature.inputs[0].shape[0] in (1, FREE)
    tensors = (*signature.inputs, *signature.outputs)
    return signature.batches_first_axis or all(spec.shape[:1] == (1,) for spec in tensors)


def _parts(rows: Array, placements: list[Placement], is_batchable: bool) -> list[Array]:
    """Neighbours of one size stay together, if the engine takes batches."""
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
    """Smaller pictures are padded at their right and bottom."""
    width, height = (max(one.canvas[axis] for one in placements) for axis in (0, 1))
    rows = np.ascontiguousarray(rows[:, :height, :width])
    for row, placement in zip(rows, placements, strict=True):
        row[placement.canvas[1] :] = row[:, placement.canvas[0] :] = fill
    return rows, [Placement(p.picture, p.scaled, (width, height), p.offset) for p in placements]
