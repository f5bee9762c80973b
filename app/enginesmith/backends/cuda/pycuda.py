"""CUDA by pycuda.

It aborts the process when a thread that has used it ends, so its engines never share a runner.
"""

import atexit
import ctypes
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from pycuda import driver

from enginesmith.backends.cuda.interface import Cuda
from enginesmith.backends.cuda.shortage import SHORTAGES
from enginesmith.backends.interface import DeviceError
from enginesmith.core.tensors import Array


class PyCuda(Cuda):
    def __init__(self) -> None:
        _call(driver.init)
        self._device = _call(driver.Device, 0)
        self._context = _call(self._device.retain_primary_context)
        self._thread = threading.local()
        # pycuda releases what its objects own when they are collected.
        self._allocations: dict[int, Any] = {}
        self._streams: dict[int, Any] = {}
        self._pinned: list[Array] = []
        self.bind_thread()
        # It aborts a process that exits with a context on its stack.
        atexit.register(driver.Context.pop)

    def bind_thread(self) -> None:
        if not getattr(self._thread, "bound", False):
            _call(self._context.push)
            self._thread.bound = True

    def compute_capability(self) -> str:
        return ".".join(map(str, self._device.compute_capability()))

    def gpu_model(self) -> str:
        return str(self._device.name())

    def free_and_total(self) -> tuple[int, int] | None:
        try:
            free, total = driver.mem_get_info()
        except driver.Error:
            return None
        return free, total

    def allocate(self, size: int) -> int:
        allocation = _call(driver.mem_alloc, size, size=size)
        self._allocations[int(allocation)] = allocation
        return int(allocation)

    def free(self, address: int) -> None:
        _call(self._allocations.pop(address).free)

    def pin(self, memory: Array) -> None:
        # pycuda's own register_host_memory raises on every array, from 2024.1 on.
        register = ctypes.CDLL("libcuda.so.1").cuMemHostRegister_v2
        if status := register(
            ctypes.c_void_p(memory.ctypes.data), ctypes.c_size_t(memory.nbytes), 0
        ):
            raise DeviceError(f"cuMemHostRegister failed with status {status}")
        self._pinned.append(memory)

    def create_stream(self, urgent: bool = False) -> int:
        """Creates a plain stream.

        pycuda has no priorities, which only order the engines of one process.
        """
        non_blocking = 1
        stream = _call(driver.Stream, non_blocking)
        self._streams[stream.handle] = stream
        return int(stream.handle)

    def upload(self, device: int, host: int, size: int, stream: int) -> None:
        _call(driver.memcpy_htod_async, device, _host_bytes(host, size), self._streams[stream])

    def download(self, host: int, device: int, size: int, stream: int) -> None:
        _call(driver.memcpy_dtoh_async, _host_bytes(host, size), device, self._streams[stream])

    def idle(self, stream: int) -> bool:
        return bool(_call(self._streams[stream].is_done))

    def wait(self, stream: int) -> None:
        _call(self._streams[stream].synchronize)

    def release(self) -> None:
        """Does nothing, as its process ends with its engine."""


def _call(function: Callable[..., Any], *arguments: object, size: int = 0) -> Any:
    try:
        return function(*arguments)
    except driver.Error as error:
        SHORTAGES.report(str(error), size)
        if isinstance(error, driver.MemoryError):
            raise MemoryError("the GPU is out of memory") from None
        raise DeviceError(str(error)) from None


def _host_bytes(address: int, size: int) -> Array:
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))
