"""Keeps a claimed build's lease alive, and carries its log and progress to the database."""

import threading
import time
from datetime import UTC, datetime
from types import TracebackType

from enginesmith.catalog.database import DatabaseAway
from enginesmith.catalog.queue import ClaimLost, Queue
from enginesmith.catalog.records import BuildRecord

_FLUSH_SECONDS = 0.25
# Also how soon a cancellation is noticed.
_RENEW_SECONDS = 1.0


class Lease:
    """Reports a build's progress on a thread, which goes on while the worker is busy or waits."""

    def __init__(self, queue: Queue, build: BuildRecord, max_log_bytes: int) -> None:
        self._queue = queue
        self._build = build
        self._max_log_bytes = max_log_bytes
        self._logged_bytes = 0
        self._lines: list[str] = []
        self._progress = (build.phase, build.fraction)
        # Each phase that the build has entered, and when.
        self.phases = [(build.phase, time.time())]
        self._writing = threading.Lock()
        self._ended = threading.Event()
        self._lost = False
        self._thread = threading.Thread(target=self._renew, daemon=True)

    def __enter__(self) -> "Lease":
        self._thread.start()
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._ended.set()
        self._thread.join()

    def log(self, line: str) -> None:
        if self._logged_bytes > self._max_log_bytes:
            return
        stamped = _stamp(line)
        self._logged_bytes += len(stamped.encode())
        if self._logged_bytes > self._max_log_bytes:
            stamped = _stamp(f"The log is cut here, at its limit of {self._max_log_bytes} bytes.")
        self._lines.append(stamped)

    def progress(self, phase: str, fraction: float) -> None:
        if phase != self._progress[0]:
            self.phases.append((phase, time.time()))
        self._progress = (phase, round(min(max(fraction, 0.0), 1.0), 3))

    def require_held(self) -> None:
        if self._lost:
            raise ClaimLost

    def closing_log(self, last_line: str) -> str:
        """Flushes the log, and returns the line for the write that ends the attempt."""
        self._flush()
        return _stamp(last_line)

    def _renew(self) -> None:
        renewed, reported = time.monotonic(), self._progress
        while not self._ended.wait(_FLUSH_SECONDS):
            if (
                self._lines
                or self._progress != reported
                or time.monotonic() > renewed + _RENEW_SECONDS
            ):
                try:
                    reported = self._progress
                    self._flush()
                    renewed = time.monotonic()
                except DatabaseAway:
                    continue
                except ClaimLost:
                    self._lost = True
                    return

    def _flush(self) -> None:
        with self._writing:
            lines = self._lines[:]
            self._queue.report(self._build, *self._progress, "".join(lines))
            del self._lines[: len(lines)]


def _stamp(line: str) -> str:
    return f"{datetime.now(UTC):%H:%M:%S} {line}\n"
