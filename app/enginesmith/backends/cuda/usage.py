"""The GPU memory of this process, as the driver counts it. CUDA itself knows only the total."""

import ctypes
import logging
import os
import random
from typing import Any

from enginesmith.backends.cuda.interface import Cuda

log = logging.getLogger(__name__)

_PAGE = 2 * 2**20
_MOST_PROCESSES = 1024
_NOT_AVAILABLE = 2**64 - 1
_TRIES = 3


class _Process(ctypes.Structure):
    """nvmlProcessInfo_t."""

    _fields_ = (("pid", ctypes.c_uint), ("bytes", ctypes.c_uint64), ("_", ctypes.c_uint * 2))


class ProcessMemory:
    def __init__(self, cuda: Cuda) -> None:
        self._pid: int | None = None
        try:
            self._nvml: Any = ctypes.CDLL("libnvidia-ml.so.1")
            self._device = ctypes.c_void_p()
            uuid = os.environ.get("CUDA_VISIBLE_DEVICES", "").encode()
            _check(self._nvml.nvmlInit_v2())
            _check(self._nvml.nvmlDeviceGetHandleByUUID(uuid, ctypes.byref(self._device)))
            self._pid = self._find_own_pid(cuda)
        except OSError as error:
            log.info("GPU memory is estimated, as NVML cannot measure it: %s", error)

    def measure(self) -> int | None:
        """None where the driver does not tell, as under WSL."""
        try:
            return self._by_pid().get(self._pid) if self._pid else None
        except OSError:
            return None

    def _find_own_pid(self, cuda: Cuda) -> int:
        """In a container, NVML lists the host's ids. Ours is the one that grows when we do."""
        for _ in range(_TRIES):
            size, before = _PAGE * random.randint(2, 16), self._by_pid()
            address = cuda.allocate(size)
            try:
                after = self._by_pid()
            finally:
                cuda.free(address)
            grown = [pid for pid in before if after.get(pid) == before[pid] + size]
            if len(grown) == 1:
                return grown[0]
        raise OSError("it does not list this process")

    def _by_pid(self) -> dict[int, int]:
        count, processes = ctypes.c_uint(_MOST_PROCESSES), (_Process * _MOST_PROCESSES)()
        listing = self._nvml.nvmlDeviceGetComputeRunningProcesses_v3
        _check(listing(self._device, ctypes.byref(count), processes))
        listed = processes[: count.value]
        return {one.pid: one.bytes for one in listed if one.bytes != _NOT_AVAILABLE}


def _check(status: int) -> None:
    if status:
        raise OSError(f"NVML error {status}")
