"""JPEGs to pixels of a model's size, by nvImageCodec. Only those pixels leave the GPU."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from nvidia import nvimgcodec

from enginesmith.backends.cuda.interface import Cuda
from enginesmith.backends.cuda.resize import Resizer
from enginesmith.core.resizing import Resize
from enginesmith.core.tensors import Array

_CPU_THREADS = 4


class JpegDecoder:
    """For one thread."""

    def __init__(self, cuda: Cuda) -> None:
        self._cuda = cuda
        self._stream = cuda.create_stream(urgent=True)
        self._resizer = Resizer(cuda, self._stream)
        # Given both, one decoder takes the second way for whole batches, at a third of the speed.
        self._decoders = []
        with suppress(RuntimeError):  # Few GPUs have units for JPEG.
            self._decoders.append(_decoder(nvimgcodec.BackendKind.HW_GPU_ONLY))
        self._decoders.append(_decoder(nvimgcodec.BackendKind.HYBRID_CPU_GPU))
        self._options = nvimgcodec.DecodeParams(apply_exif_orientation=False)

    def decode(self, files: Sequence[bytes], resizes: Sequence[Resize]) -> list[Array | None]:
        """None for a file that it cannot read. The results last until the next call."""
        try:
            return self._decode(files, resizes)
        finally:
            self._cuda.wait(self._stream)  # Tells a dead device from a bad file.

    def _decode(self, files: Sequence[bytes], resizes: Sequence[Resize]) -> list[Array | None]:
        images: dict[int, Any] = {}
        for decoder in self._decoders:
            if left := [index for index in range(len(files)) if index not in images]:
                streams = [nvimgcodec.CodeStream(files[index]) for index in left]
                decoded = decoder.decode(streams, params=self._options, cuda_stream=self._stream)
                for index, image in zip(left, decoded, strict=True):
                    if image is not None and image.shape == _stored_shape(resizes[index]):
                        images[index] = image
        pictures = [
            (one.__cuda_array_interface__["data"][0], resizes[i]) for i, one in images.items()
        ]
        results = dict(zip(images, self._resizer.resize(pictures) if images else (), strict=True))
        return [results.get(index) for index in range(len(files))]


def _decoder(kind: Any) -> Any:
    return nvimgcodec.Decoder(
        max_num_cpu_threads=_CPU_THREADS,
        backends=[nvimgcodec.Backend(kind)],
        options=":fancy_upsampling=1",  # As libjpeg does.
    )


def _stored_shape(resize: Resize) -> tuple[int, ...]:
    return (*(resize.picture[::-1] if resize.orientation < 5 else resize.picture), 3)
