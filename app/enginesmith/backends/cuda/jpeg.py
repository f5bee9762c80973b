"""JPEGs to pixels of a model's size, by nvImageCodec. Only those pixels leave the GPU."""

from collections.abc import Sequence

from nvidia import nvimgcodec

from enginesmith.backends.cuda.interface import Cuda
from enginesmith.backends.cuda.resize import Resizer
from enginesmith.core.resizing import Resize
from enginesmith.core.tensors import Array

_CPU_THREADS = 4


class JpegDecoder:
    """For one thread."""

    def __init__(self, cuda: Cuda) -> None:
        self._stream = cuda.create_stream(urgent=True)
        self._resizer = Resizer(cuda, self._stream)
        kinds = nvimgcodec.BackendKind
        self._decoder = nvimgcodec.Decoder(
            max_num_cpu_threads=_CPU_THREADS,
            backends=[
                nvimgcodec.Backend(kind) for kind in (kinds.HW_GPU_ONLY, kinds.HYBRID_CPU_GPU)
            ],
            options=":fancy_upsampling=1",  # As libjpeg does.
        )
        self._options = nvimgcodec.DecodeParams(apply_exif_orientation=False)

    def decode(self, files: Sequence[bytes], resizes: Sequence[Resize]) -> list[Array | None]:
        """None for a file that it cannot read. The results last until the next call."""
        streams = [nvimgcodec.CodeStream(file) for file in files]
        images = self._decoder.decode(streams, params=self._options, cuda_stream=self._stream)
        decoded = {
            index: (image.__cuda_array_interface__["data"][0], resize)
            for index, (image, resize) in enumerate(zip(images, resizes, strict=True))
            if image is not None and image.shape == _stored_shape(resize)
        }
        results = self._resizer.resize(list(decoded.values())) if decoded else []
        by_index = dict(zip(decoded, results, strict=True))
        return [by_index.get(index) for index in range(len(files))]


def _stored_shape(resize: Resize) -> tuple[int, ...]:
    return (*(resize.picture[::-1] if resize.orientation < 5 else resize.picture), 3)
