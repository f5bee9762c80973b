"""The calls to CUDA. Memory and streams are plain integers, as TensorRT takes them."""

from abc import ABC, abstractmethod

from enginesmith.core.tensors import Array


class Cuda(ABC):
    """Wraps the calls to one GPU.

    Every failure is a DeviceError, or a MemoryError when the GPU is full.
    """

    @abstractmethod
    def bind_thread(self) -> None:
        """Binds this thread to the device. Call it before any other use on a new thread."""

    @abstractmethod
    def compute_capability(self) -> str: ...

    @abstractmethod
    def gpu_model(self) -> str: ...

    @abstractmethod
    def free_and_total(self) -> tuple[int, int] | None:
        """Returns the bytes of the whole GPU, or None if CUDA cannot tell. It never raises."""

    @abstractmethod
    def allocate(self, size: int) -> int:
        """Allocates device memory, aligned to 256 bytes."""

    @abstractmethod
    def free(self, address: int) -> None: ...

    @abstractmethod
    def pin(self, memory: Array) -> None:
        """Locks host memory, so that copies from and to it run at full speed and overlap.

        It is kept until `release`, as CUDA would go on treating its addresses as pinned.
        """

    @abstractmethod
    def create_stream(self, urgent: bool = False) -> int:
        """Creates a stream.

        The kernels of an urgent stream start before those that wait on others.
        """

    @abstractmethod
    def upload(self, device: int, host: int, size: int, stream: int) -> None: ...

    @abstractmethod
    def download(self, host: int, device: int, size: int, stream: int) -> None: ...

    @abstractmethod
    def idle(self, stream: int) -> bool: ...

    @abstractmethod
    def wait(self, stream: int) -> None: ...

    @abstractmethod
    def release(self) -> None:
        """Frees the streams, memory and pins that were made through this object."""
