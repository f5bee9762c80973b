"""CUDA by NVIDIA's own bindings. The driver API needs no toolkit, and suits any driver."""

import uuid
from typing import Any

from cuda.bindings import driver

from enginesmith.backends.cuda.interface import Cuda
from enginesmith.backends.interface import DeviceError
from enginesmith.core.targets import Gpu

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
        self.bind_thread()

    def bind_thread(self) -> None:
        checked(driver.cuCtxSetCurrent(self._context))

    def compute_capability(self) -> str:
        return _compute_capability(self._device)

    def gpu_model(self) -> str:
        return _name(self._device)

    def allocate(self, size: int) -> int:
        return int(checked(driver.cuMemAlloc(size)))

    def free(self, address: int) -> None:
        checked(driver.cuMemFree(address))

    def pin(self, address: int, size: int) -> None:
        checked(driver.cuMemHostRegister(address, size, 0))

    def create_stream(self) -> int:
        return int(checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)))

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


def checked(result: tuple[Any, ...]) -> Any:
    status = result[0]
    if not status:
        return result[1] if len(result) > 1 else None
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
