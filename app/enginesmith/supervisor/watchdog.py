"""Tells a process that hangs from one that is busy."""

import math
import time
from contextlib import suppress

import psutil

# A longer gap between two looks means that this process was held up too, as by a suspend.
_MAX_STEP_SECONDS = 1.0


class Watchdog:
    """Ask `has_hung` more than once a second."""

    def __init__(self, pid: int, stall_seconds: float, busy_seconds: float = math.inf) -> None:
        """It may be silent for `busy_seconds` while it computes, and else for `stall_seconds`."""
        self._process = psutil.Process(pid)
        self._stall_seconds = stall_seconds
        self._looked = time.monotonic()
        self._cpu_seconds = 0.0
        self._silent = self._stalled = 0.0
        self.busy_seconds = busy_seconds

    def feed(self) -> None:
        self._silent = self._stalled = 0.0

    def has_hung(self) -> bool:
        now = time.monotonic()
        step, self._looked = min(now - self._looked, _MAX_STEP_SECONDS), now
        self._silent += step
        self._stalled += step
        with suppress(psutil.Error):
            times = self._process.cpu_times()
            if times.user + times.system > self._cpu_seconds:
                self._cpu_seconds, self._stalled = times.user + times.system, 0.0
        return self._stalled > self._stall_seconds or self._silent > self.busy_seconds
