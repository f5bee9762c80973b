"""JPEGs to pixels of a model's size, by nvImageCodec. Only those pixels leave the GPU."""

from collections.abc import Sequence

from nvidia import nvimgcodec

from enginesmith.backends.cuda.interface import Cuda
from enginesmith.backends.cuda.resize import Resizer
from enginesmith.core.resizing import Resize
from enginesmith.core.tensors import Array
from enginesmith.system.resources import core_count

_MOST_CPU_THREADS = 8


class JpegDecoder:
    """For one thread."""

    def __init__(self, cuda: Cuda) -> None:
        self._cuda = cuda
        self._stream = cuda.create_stream(urgent=True)
        self._resizer = Resizer(cuda, self._stream)
        self._decoder = nvimgcodec.Decoder(
            max_num_cpu_threads=min(max(core_count() // 2, 1), _MOST_CPU_THREADS),
            # Not the hardware decoder, whose result for a damaged file depends on earlier pictures.
            backends=[nvimgcodec.Backend(nvimgcodec.BackendKind.HYBRID_CPU_GPU)],
            options=":fancy_upsampling=1",  # As libjpeg does.
        )
        self._options = nvimgcodec.DecodeParams(apply_exif_orientation=False)

    def decode(self, files: Sequence[bytes], resizes: Sequence[Resize]) -> list[Array | None]:
        """None for a file that it cannot read. The results last until the next call."""
        try:
            return self._decode(files, resizes)
        finally:
            self._cuda.wait(self._stream)  # Tells a dead device from a bad file.

    def _decode(self, files: Sequence[bytes], resizes: Sequence[Resize]) -> list[Array | None]:
        streams = [nvimgcodec.CodeStream(file) for file in files]
        decoded = self._decoder.decode(streams, params=self._options, cuda_stream=self._stream)
        images = {
            index: image
            for index, (image, resize) in enumerate(zip(decoded, resizes, strict=True))
            if image is not None and image.shape == _stored_shape(resize)
        }
        pictures = [
            (one.__cuda_array_interface__["data"][0], resizes[i]) for i, one in images.items()
        ]
        results = dict(zip(images, self._resizer.resize(pictures) if images else (), strict=True))
        return [results.get(index) for index in range(len(files))]


def _stored_shape(resize: Resize) -> tuple[int, ...]:
    return (*(resize.picture[::-1] if resize.orientation < 5 else resize.picture), 3)
