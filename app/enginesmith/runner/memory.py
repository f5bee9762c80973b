"""What a runner's engines hold, on the host or on its GPU."""

import ctypes
import threading
import time

import psutil

from enginesmith.backends.cuda import open_cuda
from enginesmith.backends.cuda.usage import ProcessMemory
from enginesmith.backends.interface import Engine
from enginesmith.system.settings import CudaBinding

_M_ARENA_MAX = -8
_MEASURING_SECONDS = 2.0
_SPARE_BYTES = 16 * 2**20
# Memory that is given back must be faulted in again, so a busy runner does that seldom.
_BUSY_TRIM_SECONDS = 10.0


class HostMemory:
    """Engines count with what they hold at rest, so that one large run evicts no other."""

    def __init__(self, run_bytes: int) -> None:
        from enginesmith.backends import ort_arena  # A runner for TensorRT never imports it.

        # glibc does not trim the end of a thread's own heap.
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
        ort_arena.open_arena(run_bytes)
        self._shrink_arena = ort_arena.shrink_arena
        self._process = psutil.Process()
        self._process_bytes = self._trimmed_bytes = self._private_bytes()
        self._trimmed_at = 0.0

    def trim(self) -> int:
        """Give back what no run is using. Returns what is left."""
        self._shrink_arena()
        ctypes.CDLL(None).malloc_trim(0)
        self._trimmed_at, self._trimmed_bytes = time.monotonic(), self._private_bytes()
        return self._trimmed_bytes

    def tidy(self, was_idle: bool) -> None:
        size = self._private_bytes()
        self._trimmed_bytes = min(self._trimmed_bytes, size)
        is_due = was_idle or time.monotonic() - self._trimmed_at > _BUSY_TRIM_SECONDS
        if is_due and size > self._trimmed_bytes + _SPARE_BYTES:
            least = self._trimmed_bytes
            self.trim()
            if not was_idle:  # Runs under way hold some.
                self._trimmed_bytes = least

    def by_slot(self, own_bytes: dict[int, int]) -> dict[int, int]:
        """The oldest engine counts with the process itself."""
        return {
            slot: size + (self._process_bytes if index == 0 else 0)
            for index, (slot, size) in enumerate(own_bytes.items())
        }

    def _private_bytes(self) -> int:
        memory = self._process.memory_info()
        return int(memory.rss - memory.shared)


class GpuMemory:
    """Of a process with one engine."""

    def __init__(self, engine: Engine, binding: CudaBinding) -> None:
        self._engine = engine
        self.measure = ProcessMemory(open_cuda(binding)).measure
        self._measured: int | None = None

    def follow(self) -> None:
        self._measured = self.measure()
        if self._measured:
            threading.Thread(target=self._follow, daemon=True).start()

    def size(self) -> int:
        return self._measured or self._engine.device_bytes()

    def _follow(self) -> None:
        """On a thread, as the driver can take milliseconds to answer."""
        while True:
            time.sleep(_MEASURING_SECONDS)
            self._measured = self.measure()
