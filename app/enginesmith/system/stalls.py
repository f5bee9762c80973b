"""Tells a compile that will never end from one that is slow."""

import time
from contextlib import suppress

import psutil

# A longer gap between two looks means that this process was held up too, as by a suspend.
_MAX_STEP_SECONDS = 1.0
_BYTES_PER_ALLOWANCE = 2**28
_NODES_PER_ALLOWANCE = 1000


def allowed_silence(seconds: float, model_bytes: int, nodes: int) -> float:
    """TensorRT reports nothing while it compiles a fused range, which can be a whole model."""
    return seconds * (1 + model_bytes / _BYTES_PER_ALLOWANCE + nodes / _NODES_PER_ALLOWANCE)


class Silence:
    """How long a process has gone without progress. Ask `seconds` more than once a second."""

    def __init__(self, pid: int) -> None:
        self._process = psutil.Process(pid)
        self._looked = time.monotonic()
        self._used = self._seconds = 0.0

    def end(self) -> None:
        self.seconds()
        self._seconds = 0.0

    def seconds(self) -> float:
        """A build yields its core to serving, and the time that it waits for one is left out."""
        now = time.monotonic()
        step, self._looked = min(now - self._looked, _MAX_STEP_SECONDS), now
        with suppress(psutil.Error):
            times = self._process.cpu_times()
            before, self._used = self._used, times.user + times.system
            if self._process.status() == psutil.STATUS_RUNNING:
                step = min(step, self._used - before)
        self._seconds += step
        return self._seconds
