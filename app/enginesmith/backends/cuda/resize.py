"""Turns, crops and resizes pictures that lie on the GPU: first their rows, then their columns."""

import ctypes
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from cuda.bindings import driver, nvrtc

from enginesmith.backends.cuda.bindings import checked
from enginesmith.backends.cuda.buffers import DeviceBuffer, pinned_bytes
from enginesmith.backends.cuda.interface import Cuda
from enginesmith.core.resizing import MOST_PIXELS, Resize
from enginesmith.core.tensors import Array

PASS = np.dtype("i8," * 10 + "f8,f8")

_BLOCKS, _THREADS = 128, 256


class Resizer:
    def __init__(self, cuda: Cuda, stream: int) -> None:
        self._cuda, self._stream = cuda, stream
        module = checked(driver.cuModuleLoadData(compiled(cuda.compute_capability())))
        self._kernel = checked(driver.cuModuleGetFunction(module, b"resize"))
        self._passes, self._between, self._results = (DeviceBuffer(cuda) for _ in range(3))
        self._host = pinned_bytes(cuda, 3 * MOST_PIXELS)

    def resize(self, pictures: Sequence[tuple[int, Resize]]) -> list[Array]:
        """Each is the address of packed RGB. The results last until the next call."""
        between = _reserve(self._between, sum(3 * r.size[0] * r.picture[1] for _, r in pictures))
        size = sum(3 * r.size[0] * r.size[1] for _, r in pictures)
        target, done = _reserve(self._results, size), 0
        passes, results = np.empty((2, len(pictures)), PASS), []
        for index, (source, resize) in enumerate(pictures):
            passes[0, index], passes[1, index] = passes_of(resize, source, between, target + done)
            results.append(np.ndarray((*resize.size[::-1], 3), np.uint8, self._host, done))
            between += 3 * resize.size[0] * resize.picture[1]
            done += results[-1].nbytes

        address = _reserve(self._passes, passes.nbytes)
        self._cuda.upload(address, passes.ctypes.data, passes.nbytes, self._stream)
        shape = (_BLOCKS, len(pictures), 1, _THREADS, 1, 1)
        for first in (address, address + passes[0].nbytes):
            arguments = (first,), (ctypes.c_void_p,)
            checked(driver.cuLaunchKernel(self._kernel, *shape, 0, self._stream, arguments, 0))
        self._cuda.download(self._host.ctypes.data, target, size, self._stream)
        self._cuda.wait(self._stream)
        return results


def passes_of(resize: Resize, source: int, between: int, target: int) -> list[tuple[float, ...]]:
    (width, height), (wide, high) = resize.picture, resize.size
    across, down = (3, 3 * width) if resize.orientation < 5 else (3 * height, 3)
    if resize.orientation in (2, 3, 6, 7):
        source, across = source + (width - 1) * across, -across
    if resize.orientation in (3, 4, 7, 8):
        source, down = source + (height - 1) * down, -down
    left, top, right, bottom = resize.box
    row, is_cubic = 3 * wide, resize.resample == "bicubic"
    rows = (source, between, across, down, 3, row, width, wide, height)
    columns = (between, target, row, 3, row, 3, height, high, wide)
    return [
        (*rows, is_cubic, left, (right - left) / wide),
        (*columns, is_cubic, top, (bottom - top) / high),
    ]


def compiled(compute_capability: str) -> bytes:
    source = Path(__file__).with_suffix(".cu").read_bytes()
    program = checked(nvrtc.nvrtcCreateProgram(source, b"resize.cu", 0, [], []))
    option = f"--gpu-architecture=sm_{compute_capability.replace('.', '')}"
    checked(nvrtc.nvrtcCompileProgram(program, 1, [option.encode()]))
    checked(nvrtc.nvrtcGetCUBIN(program, code := bytes(checked(nvrtc.nvrtcGetCUBINSize(program)))))
    checked(nvrtc.nvrtcDestroyProgram(program))
    return code


def _reserve(buffer: DeviceBuffer, size: int) -> int:
    """In powers of two, as to free GPU memory waits for the runs of all engines."""
    return buffer.reserve(1 << size.bit_length())
