"""The limits on a pipeline's time and memory. Past one, its process ends and is replaced.

Code that blocks the event loop stops the heartbeat, and the supervisor ends the process for that.
"""

import asyncio
import logging
import os
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NoReturn, TypeVar

import psutil

from enginesmith.ipc.runner_messages import OUT_OF_MEMORY, STUCK
from enginesmith.system.memory_cap import cap_memory
from enginesmith.system.settings import Settings

log = logging.getLogger(__name__)

T = TypeVar("T")

# With more of its memory in use, even a thread may fail to start.
_FULL_SHARE = 0.95
# With more in use once a request has failed for lack of memory, that request was not the cause.
_LEAKED_SHARE = 0.5


class _Threads(ThreadPoolExecutor):
    """Runs the work of `asyncio.to_thread`, and notes when each piece began."""

    def __init__(self, began: dict[object, float]) -> None:
        super().__init__()
        self._began = began

    def submit(self, work: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        def timed() -> T:
            self._began[key := object()] = time.monotonic()
            try:
                return work(*arguments, **keywords)
            finally:
                del self._began[key]

        return super().submit(timed)


class Limits:
    def __init__(self, settings: Settings) -> None:
        self._seconds = settings.batch_timeout_seconds
        self._bytes = settings.pipeline_memory_mb * 2**20
        self._process = psutil.Process()
        self._share = _FULL_SHARE
        # What cannot be interrupted, and since when: work on threads, and runs that were cancelled.
        self._uninterruptible: dict[object, float] = {}
        self.threads = _Threads(self._uninterruptible)
        # Further calls wait here, so that a pipeline cannot fill a model's queue.
        self.calls_at_once = max(settings.max_queue // 4, 1)
        cap_memory(self._bytes)

    def cancel(self, run: "asyncio.Task[None]") -> None:
        if not self.was_cancelled(run):
            self._uninterruptible[run] = time.monotonic()
            run.add_done_callback(self._uninterruptible.pop)
        run.cancel()

    def was_cancelled(self, run: "asyncio.Task[None]") -> bool:
        return run in self._uninterruptible

    def note_failure(self, error: BaseException) -> None:
        if BaseExceptionGroup("", [error]).subgroup(MemoryError):
            self._share = _LEAKED_SHARE

    def check(self) -> int:
        """Ends the process if it is past a limit. Returns the bytes of memory that it has."""
        now, memory = time.monotonic(), self._process.memory_info()
        if any(now - since > self._seconds for since in list(self._uninterruptible.values())):
            leave(STUCK, f"a thread, or a cancelled request, went on for {self._seconds:g} s")
        if memory.data > self._share * self._bytes:
            leave_for_memory()
        self._share = _FULL_SHARE
        return int(memory.rss - memory.shared)


def leave_for_memory() -> NoReturn:
    leave(OUT_OF_MEMORY, "it has used up its memory (ENGINESMITH_PIPELINE_MEMORY_MB)")


def leave(status: int, reason: str) -> NoReturn:
    try:
        log.error("This process ends, as %s", reason)
    finally:
        os._exit(status)
