"""What a runner's engines hold, on the host or on its GPU."""

import ctypes
import logging
import time
from functools import cached_property

import psutil

from enginesmith.backends.cuda import open_cuda
from enginesmith.backends.cuda.shortage import SHORTAGES
from enginesmith.backends.cuda.usage import ProcessMemory
from enginesmith.backends.interface import PROCESS_BYTES, DeviceError, Engine, Shortage
from enginesmith.core.tensors import Array
from enginesmith.system.settings import CudaBinding

log = logging.getLogger(__name__)

_M_ARENA_MAX = -8
_SPARE_BYTES = 16 * 2**20
# Memory that is given back must be faulted in again, so a busy runner does that seldom.
_BUSY_TRIM_SECONDS = 10.0
# The driver takes milliseconds to count, and may hold up launches meanwhile, so it is asked seldom.
_REFRESH_SECONDS = 30.0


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
        """Gives back what no run is using, and returns what is left."""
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
        """Returns each engine's memory. The oldest engine counts with the process itself."""
        return {
            slot: size + (self._process_bytes if index == 0 else 0)
            for index, (slot, size) in enumerate(own_bytes.items())
        }

    def _private_bytes(self) -> int:
        memory = self._process.memory_info()
        return int(memory.rss - memory.shared)


class GpuMemory:
    """Counts each engine's GPU memory. Calls take turns with loads, so that none is miscounted."""

    def __init__(self, binding: CudaBinding, shared: Array) -> None:
        self._binding, self._shared = binding, shared
        # By slot, the oldest first: an engine, and what it took beyond its own count.
        self._engines: dict[int, tuple[Engine, int]] = {}
        self.by_slot: dict[int, int] = {}
        # When `by_slot` was measured, and the engines' own counts at that time.
        self._refreshed_at = 0.0
        self._counted: dict[int, int] = {}
        # The last one, which a load clears as it begins.
        self.shortage: Shortage | None = None

    def measure(self) -> int | None:
        """Returns the bytes of the whole process. The driver can take milliseconds to answer."""
        return self._process.measure()

    def add(self, slot: int, engine: Engine, before: int | None) -> None:
        after = self.measure()
        uncounted = after - before - engine.device_bytes() if before and after else 0
        self._engines[slot] = engine, uncounted
        self.refresh()

    def close(self, slot: int) -> None:
        engine, _ = self._engines.pop(slot)
        engine.close()
        self.refresh()

    def needs_refresh(self, now: float) -> bool:
        return now - self._refreshed_at > _REFRESH_SECONDS or self._count() != self._counted

    def refresh(self) -> None:
        """Measures each engine's memory again.

        The oldest engine counts with all that the others do not explain.
        """
        self._refreshed_at, self._counted = time.monotonic(), self._count()
        sizes = dict(self._counted)
        if sizes:
            oldest, total = next(iter(sizes)), self.measure()
            rest = total - sum(sizes.values()) if total else PROCESS_BYTES
            sizes[oldest] = max(sizes[oldest] + rest, 0)
        self.by_slot = sizes

    def _count(self) -> dict[int, int]:
        return {
            slot: max(engine.device_bytes() + uncounted, 0)
            for slot, (engine, uncounted) in self._engines.items()
        }

    def _record_shortage(self, shortage: Shortage) -> None:
        self.shortage = shortage

    @cached_property
    def _process(self) -> ProcessMemory:
        """Opened by the first load, which can then say why CUDA does not start."""
        process = SHORTAGES.start(self._binding, self._record_shortage)
        self._cuda = open_cuda(self._binding)
        try:
            self._cuda.pin(self._shared)
        except (DeviceError, MemoryError) as error:
            log.warning("Shared memory cannot be pinned, so copies will be slower: %s", error)
        return process
