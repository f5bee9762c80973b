"""Device and pinned host memory that is counted."""

import mmap

import numpy as np

from enginesmith.backends.cuda.interface import Cuda
from enginesmith.core.tensors import Array

ALIGNMENT = 256


def aligned(size: int) -> int:
    """Rounds a size up to the alignment, and never to 0: TensorRT wants an address even for an
    empty tensor."""
    return max(1, -(-size // ALIGNMENT)) * ALIGNMENT


class DeviceBuffer:
    """Grows when asked, and loses its contents when it does."""

    def __init__(self, cuda: Cuda) -> None:
        self._cuda = cuda
        self.address = 0
        self.size = 0

    def reserve(self, size: int) -> int:
        size = aligned(size)
        if size > self.size:
            self.free()
            self.address = self._cuda.allocate(size)
            self.size = size
        return self.address

    def free(self) -> None:
        address, self.address, self.size = self.address, 0, 0
        if address:
            self._cuda.free(address)


def pinned_bytes(cuda: Cuda, size: int) -> Array:
    """Allocates zeroed host memory, pinned until `cuda` is released."""
    memory = np.frombuffer(mmap.mmap(-1, aligned(size), flags=mmap.MAP_PRIVATE), np.uint8)
    cuda.pin(memory)
    return memory
