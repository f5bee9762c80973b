"""Runs one build in a child process, so that an abort, a hang or a leak ends only that build."""

import os
import selectors
import signal
import subprocess
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import psutil

from enginesmith.backends.interface import Reporter
from enginesmith.builder.job import BuildJob, BuildResult, ChildTask, Finished, PhaseProgress
from enginesmith.core.findings import Finding
from enginesmith.core.targets import Gpu
from enginesmith.system.frames import FrameReader
from enginesmith.system.processes import describe_exit, environment_without_secrets, spawn
from enginesmith.system.resources import memory_bytes
from enginesmith.system.settings import Settings

_TICK_SECONDS = 0.2
_LAST_LINES = 12
_MAX_LINE_BYTES = 8192


@dataclass(frozen=True)
class Limits:
    seconds: float
    memory_bytes: int

    @classmethod
    def of(cls, settings: Settings) -> "Limits":
        memory = (settings.build_memory_mb or 0) * 2**20 or memory_bytes() * 3 // 4
        return cls(settings.build_timeout_seconds, memory)


def run_in_child(
    job: BuildJob,
    reporter: Reporter,
    limits: Limits,
    gpu: Gpu | None = None,
    checkpoint: Callable[[], None] = lambda: None,
) -> BuildResult:
    """`checkpoint` is called several times a second, and may raise to abandon the build."""
    events, events_end = os.pipe()
    with open(events, "rb", buffering=0), open(events_end, "wb") as child_end:
        child = spawn(
            "enginesmith.builder.pipeline.main",
            ChildTask(job, events_end),
            environment=environment_without_secrets(gpu) | {"TMPDIR": str(job.work_dir)},
            pass_fds=[events_end],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        child_end.close()
        with child:
            try:
                return _Watch(child, events, reporter, limits).until_end(checkpoint)
            finally:
                if child.returncode is None:
                    # TensorRT's own way to cancel can go unheard for most of a build.
                    os.killpg(child.pid, signal.SIGKILL)


class _Watch:
    def __init__(
        self, child: "subprocess.Popen[bytes]", events: int, reporter: Reporter, limits: Limits
    ) -> None:
        assert child.stdout is not None
        self._child = child
        self._events = events
        self._reporter = reporter
        self._limits = limits
        self._event_reader = FrameReader(PhaseProgress | Finished)
        self._output = child.stdout.fileno()
        self._unfinished_line = b""
        self._last_lines: deque[str] = deque(maxlen=_LAST_LINES)
        self._phase = "start"
        self._result: BuildResult | None = None

    def until_end(self, checkpoint: Callable[[], None]) -> BuildResult:
        started = checked = time.monotonic()
        with selectors.DefaultSelector() as selector:
            for descriptor in (self._output, self._events):
                selector.register(descriptor, selectors.EVENT_READ)
            while selector.get_map() or not self._has_exited():
                for key, _ in selector.select(_TICK_SECONDS) if selector.get_map() else ():
                    if not self._read(key.fd):
                        selector.unregister(key.fd)
                if (now := time.monotonic()) - checked >= _TICK_SECONDS:
                    checked = now
                    checkpoint()
                    if overrun := self._overrun(now - started):
                        return overrun
        return self._result or self._failure(
            "build_crashed",
            f"The build's process {describe_exit(self._child.returncode)}",
            "This is a fault in the runtime, or the host ran out of memory. Build again; if it "
            "recurs, try another precision, a smaller profile or backend=onnxruntime.",
        )

    def _has_exited(self) -> bool:
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(_TICK_SECONDS)
        return self._child.returncode is not None

    def _read(self, descriptor: int) -> bool:
        data = os.read(descriptor, 2**16)
        if descriptor == self._events:
            for event in self._event_reader.feed(data):
                self._take_event(event)
            return bool(data)
        *lines, rest = (self._unfinished_line + data).split(b"\n")
        if rest and (not data or len(rest) > _MAX_LINE_BYTES):
            lines, rest = [*lines, rest], b""
        self._unfinished_line = rest
        for line in lines:
            if text := line[:_MAX_LINE_BYTES].decode(errors="replace").rstrip():
                self._last_lines.append(text)
                self._reporter.log(text)
        return bool(data)

    def _take_event(self, event: PhaseProgress | Finished) -> None:
        if isinstance(event, Finished):
            self._result = event.result
        else:
            self._phase = event.phase
            self._reporter.progress(event.phase, event.fraction)

    def _overrun(self, seconds: float) -> BuildResult | None:
        if seconds > self._limits.seconds:
            return self._failure(
                "build_timeout",
                f"The build passed its time limit of {self._limits.seconds:g} s",
                "Use fewer or narrower profiles, or raise ENGINESMITH_BUILD_TIMEOUT_SECONDS.",
            )
        if self._memory_in_use() > self._limits.memory_bytes:
            return self._failure(
                "build_memory_limit",
                f"The build passed its memory limit of {self._limits.memory_bytes // 2**20} MiB",
                "Use a smaller profile, or raise ENGINESMITH_BUILD_MEMORY_MB.",
            )
        return None

    def _memory_in_use(self) -> int:
        # Watched, since CUDA reserves far more address space than a limit on it could allow.
        used = 0
        with suppress(psutil.Error):
            root = psutil.Process(self._child.pid)
            for process in (root, *root.children(recursive=True)):
                memory = process.memory_info()
                used += memory.rss - memory.shared
        return used

    def _failure(self, code: str, event: str, fix: str) -> BuildResult:
        message, detail = f"{event} in the phase '{self._phase}'.", "\n".join(self._last_lines)
        return BuildResult(
            error=f"{message} {fix}" + (f" Its last log lines:\n{detail}" if detail else ""),
            findings=[Finding("error", code, message, fix, detail=detail or None)],
        )
