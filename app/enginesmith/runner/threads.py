"""Work that a runner's loop does not wait for, and a limit on the work that it does wait for."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


class WorkThread:
    """Does one piece of work at a time. What follows it runs on the loop's own thread."""

    def __init__(self, name: str, wake: Callable[[], None]) -> None:
        self._executor = ThreadPoolExecutor(1, name)
        self._wake = wake
        self._work: tuple[Future[Any], Callable[[Callable[[], Any]], None]] | None = None
        self.since: float | None = None

    def start(self, work: Callable[[], T], follow: Callable[[Callable[[], T]], None]) -> None:
        """`follow` gets a function that returns the result, or raises what the work did."""
        self.since, future = time.monotonic(), self._executor.submit(work)
        self._work = future, follow
        future.add_done_callback(lambda _: self._wake())

    def is_free(self) -> bool:
        if self._work and self._work[0].done():
            (future, follow), self._work, self.since = self._work, None, None
            follow(future.result)
        return self._work is None


class Interrupter:
    """Stops a run on the loop's thread that has lasted `seconds`, or at most twice that."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._stop: Callable[[], None] | None = None
        self._runs = 0
        self._has_begun = threading.Event()
        threading.Thread(target=self._watch, name="interrupter", daemon=True).start()

    def begin(self, stop: Callable[[], None]) -> None:
        self._runs += 1
        self._stop = stop
        if not self._has_begun.is_set():
            self._has_begun.set()

    def end(self) -> None:
        self._stop = None

    def _watch(self) -> None:
        while self._has_begun.wait():
            self._has_begun.clear()
            runs = self._runs
            time.sleep(self._seconds)
            if runs == self._runs and self._stop:
                self._stop()
