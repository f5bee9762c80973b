"""The inside of a build's child process."""

import os
import sys
import threading
from contextlib import suppress

from enginesmith.backends.cuda.shortage import SHORTAGES
from enginesmith.backends.interface import DeviceError
from enginesmith.builder.job import ChildTask, Event, Finished, PhaseProgress, ShortOfMemory
from enginesmith.builder.steps.lazy_sympy import defer_sympy
from enginesmith.system.frames import frame
from enginesmith.system.imports import quick_imports
from enginesmith.system.processes import become_expendable, begin_child
from enginesmith.system.settings import CudaBinding

# Serving comes first when they share cores.
_NICENESS = 5


class _PipeReporter:
    def __init__(self, events_fd: int) -> None:
        self._events = os.fdopen(events_fd, "wb")
        self._lock = threading.Lock()  # TensorRT calls from its own threads.

    def log(self, line: str) -> None:
        with self._lock:
            sys.stdout.buffer.write(line.encode(errors="replace") + b"\n")
            sys.stdout.buffer.flush()

    def progress(self, phase: str, fraction: float) -> None:
        self.send(PhaseProgress(phase, fraction))

    def send(self, event: Event) -> None:
        with self._lock:
            self._events.write(frame(event))
            self._events.flush()


def _report_shortages(binding: CudaBinding, reporter: _PipeReporter) -> None:
    """Tells the worker of each shortage, so that it can end this build and start it again."""
    with suppress(DeviceError, MemoryError):  # The build meets these again, and explains them.
        SHORTAGES.start(binding, lambda shortage: reporter.send(ShortOfMemory(shortage)))


def main() -> None:
    task = begin_child(ChildTask)
    os.nice(_NICENESS)
    become_expendable()

    defer_sympy()
    reporter = _PipeReporter(task.events_fd)
    if task.failed:
        from enginesmith.builder.steps.fault import find_fault

        reporter.send(Finished(find_fault(task.job, task.failed, reporter)))
    else:
        with quick_imports():
            from enginesmith.builder.steps.run import run_build

        if task.job.config.gpu:
            _report_shortages(task.job.config.cuda, reporter)
        reporter.send(Finished(run_build(task.job, reporter, reporter.send)))
    # Native objects may crash when the interpreter frees them in its own order.
    os._exit(0)
