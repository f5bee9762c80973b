"""CUDA by NVIDIA's own bindings. The driver API needs no toolkit, and suits any driver."""

import uuid
from typing import Any

from cuda.bindings import driver

from enginesmith.backends.cuda.interface import Cuda
from enginesmith.backends.cuda.shortage import SHORTAGES
from enginesmith.backends.interface import DeviceError
from enginesmith.core.targets import Gpu
from enginesmith.core.tensors import Array

_RESULT = driver.CUresult
_NO_DRIVER = "no NVIDIA driver is installed (libcuda.so.1 is missing)"
# What CUDA says on a host with no GPU. Any other error comes from a driver.
NO_GPU_ERRORS = (_NO_DRIVER, "CUDA_ERROR_NO_DEVICE", "CUDA_ERROR_STUB_LIBRARY")


def list_gpus() -> list[Gpu]:
    _initialize()
    return [_describe(index) for index in range(checked(driver.cuDeviceGetCount()))]


class CudaBindings(Cuda):
    def __init__(self) -> None:
        _initialize()
        self._device = checked(driver.cuDeviceGet(0))
        self._context = checked(driver.cuDevicePrimaryCtxRetain(self._device))
        self._allocations: set[int] = set()
        self._pinned: list[Array] = []
        self._streams: list[int] = []
        self.bind_thread()

    def bind_thread(self) -> None:
        checked(driver.cuCtxSetCurrent(self._context))

    def compute_capability(self) -> str:
        return _compute_capability(self._device)

    def gpu_model(self) -> str:
        return _name(self._device)

    def free_and_total(self) -> tuple[int, int] | None:
        status, free, total = driver.cuMemGetInfo()
        return None if status else (free, total)

    def allocate(self, size: int) -> int:
        self._allocations.add(address := int(checked(driver.cuMemAlloc(size), size)))
        return address

    def free(self, address: int) -> None:
        self._allocations.remove(address)
        checked(driver.cuMemFree(address))

    def pin(self, memory: Array) -> None:
        checked(driver.cuMemHostRegister(memory.ctypes.data, memory.nbytes, 0))
        self._pinned.append(memory)

    def create_stream(self, urgent: bool = False) -> int:
        flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
        stream = int(checked(driver.cuStreamCreateWithPriority(flags, -1 if urgent else 0)))
        self._streams.append(stream)
        return stream

    def upload(self, device: int, host: int, size: int, stream: int) -> None:
        checked(driver.cuMemcpyHtoDAsync(device, host, size, stream))

    def download(self, host: int, device: int, size: int, stream: int) -> None:
        checked(driver.cuMemcpyDtoHAsync(host, device, size, stream))

    def idle(self, stream: int) -> bool:
        result = driver.cuStreamQuery(stream)
        if result[0] == _RESULT.CUDA_ERROR_NOT_READY:
            return False
        checked(result)
        return True

    def wait(self, stream: int) -> None:
        checked(driver.cuStreamSynchronize(stream))

    def release(self) -> None:
        while self._streams:
            self.wait(stream := self._streams.pop())
            checked(driver.cuStreamDestroy(stream))
        for address in list(self._allocations):
            self.free(address)
        while self._pinned:
            checked(driver.cuMemHostUnregister(self._pinned[-1].ctypes.data))
            self._pinned.pop()


def checked(result: tuple[Any, ...], size: int = 0) -> Any:
    """Returns the value of a call to the driver, which asked for `size` bytes, or raises."""
    status = result[0]
    if not status:
        return result[1] if len(result) > 1 else None
    SHORTAGES.report(status.name, size)
    if status == _RESULT.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError("the GPU is out of memory")
    raise DeviceError(status.name)


def _initialize() -> None:
    try:
        checked(driver.cuInit(0))
    except RuntimeError:
        raise DeviceError(_NO_DRIVER) from None


def _compute_capability(device: Any) -> str:
    attributes = driver.CUdevice_attribute
    parts = (
        attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
        attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
    )
    return ".".join(str(checked(driver.cuDeviceGetAttribute(part, device))) for part in parts)


def _name(device: Any) -> str:
    return str(checked(driver.cuDeviceGetName(128, device)).split(b"\0")[0].decode())


def _describe(index: int) -> Gpu:
    device = checked(driver.cuDeviceGet(index))
    name = _name(device)
    # In CUDA 12, only the call with the suffix tells a MIG slice from its GPU.
    get_uuid = getattr(driver, "cuDeviceGetUuid_v2", driver.cuDeviceGetUuid)
    identity = uuid.UUID(bytes=bytes(checked(get_uuid(device)).bytes))
    return Gpu(
        index=index,
        uuid=f"{'MIG' if ' MIG ' in name else 'GPU'}-{identity}",
        name=name,
        compute_capability=_compute_capability(device),
        memory_bytes=checked(driver.cuDeviceTotalMem(device)),
    )
