"""Runs one build in a child process, so that an abort, a hang or a leak ends only that build."""

import os
import selectors
import signal
import subprocess
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import psutil

from enginesmith.backends.interface import Reporter, Shortage
from enginesmith.builder.job import (
    BuildJob,
    BuildResult,
    ChildTask,
    Compiling,
    Event,
    Fault,
    Finished,
    PhaseProgress,
    ShortOfMemory,
)
from enginesmith.core.findings import Finding
from enginesmith.core.fixes import Fix, joined, offer
from enginesmith.core.targets import Gpu
from enginesmith.doctor.diagnosis.causes import FALLBACK
from enginesmith.doctor.reduction.suspect import Failure, Kind
from enginesmith.system.frames import FrameReader
from enginesmith.system.processes import (
    HUGE_PAGES,
    describe_exit,
    environment_without_secrets,
    spawn,
)
from enginesmith.system.resources import memory_bytes
from enginesmith.system.settings import Settings
from enginesmith.system.stalls import Silence

_TICK_SECONDS = 0.2
# A compile that runs away also grows, and may reach the limit on memory first.
_RUNAWAY_SECONDS = 15
_LAST_LINES = 12
_MAX_LINE_BYTES = 8192

KERNELS_SKIPPED = "kernels_skipped"


class GpuFull(Exception):
    """The build was ended, as a shortage of GPU memory would have decided its result."""

    def __init__(self, shortage: Shortage, gpu: Gpu) -> None:
        super().__init__(shortage.describe(gpu))
        self.shortage = shortage


@dataclass(frozen=True)
class Limits:
    seconds: float
    memory_bytes: int
    stall_seconds: float
    reduce_seconds: float
    gpu_wait_seconds: float

    @classmethod
    def of(cls, settings: Settings) -> "Limits":
        memory = (settings.build_memory_mb or 0) * 2**20 or memory_bytes() * 3 // 4
        return cls(
            settings.build_timeout_seconds,
            memory,
            settings.compile_stall_seconds,
            settings.reduce_seconds,
            settings.gpu_wait_seconds,
        )


def run_in_child(
    job: BuildJob,
    reporter: Reporter,
    limits: Limits,
    gpu: Gpu | None,
    checkpoint: Callable[[], None],
    failed: BuildResult | None = None,
) -> BuildResult:
    """Returns what the child built, or why it died. Raises GpuFull."""
    events, events_end = os.pipe()
    with open(events, "rb", buffering=0), open(events_end, "wb") as child_end:
        child = spawn(
            "enginesmith.builder.steps.main",
            ChildTask(job, events_end, failed),
            environment=environment_without_secrets(gpu)
            | HUGE_PAGES
            | {"TMPDIR": str(job.work_dir)},
            pass_fds=[events_end],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        child_end.close()
        with child:
            try:
                return _Watch(child, events, reporter, limits, gpu).until_end(checkpoint)
            finally:
                if child.returncode is None:
                    # TensorRT's own way to cancel can go unheard for most of a build.
                    os.killpg(child.pid, signal.SIGKILL)


class _Watch:
    def __init__(
        self,
        child: "subprocess.Popen[bytes]",
        events: int,
        reporter: Reporter,
        limits: Limits,
        gpu: Gpu | None,
    ) -> None:
        assert child.stdout is not None
        self._child = child
        self._events = events
        self._reporter = reporter
        self._limits = limits
        self._gpu = gpu
        # Set once a compile has skipped a kernel for lack of GPU memory.
        self._skipped: GpuFull | None = None
        self._event_reader = FrameReader(Event)
        self._output = child.stdout.fileno()
        self._unfinished_line = b""
        self._last_lines: deque[str] = deque(maxlen=_LAST_LINES)
        self._phase = "start"
        self._compiling: Compiling | None = None
        self._silence = Silence(child.pid)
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
        if self._result:
            return self._with_skipped_kernels(self._result)
        if self._skipped and self._compiling:  # Not every refused allocation is survived.
            raise self._skipped
        short = f"the host or GPU {self._gpu.index} ({self._gpu.name})" if self._gpu else "the host"
        return self._failure(
            "build_crashed",
            f"The build's process {describe_exit(self._child.returncode)}",
            joined(
                f"This is a fault in the runtime, or {short} ran out of memory. Build again; if it "
                "recurs, try another precision or a smaller profile.",
                offer("Or use {}.", backend="onnxruntime"),
            ),
            # That signal comes from outside, as when the host has no memory left.
            None if self._child.returncode == -signal.SIGKILL else "crashed",
        )

    def _with_skipped_kernels(self, result: BuildResult) -> BuildResult:
        if not self._skipped or result.error:
            return result
        message = f"{self._skipped} TensorRT skipped some kernels, so the engine may be slower."
        fix = "Build it again when the GPU has more free memory."
        detail = self._skipped.shortage.detail
        finding = Finding("warning", KERNELS_SKIPPED, message, fix, detail=detail)
        return replace(result, findings=[*result.findings, finding])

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

    def _take_event(self, event: Event) -> None:
        self._silence.end()
        if isinstance(event, Finished):
            self._result = event.result
        elif isinstance(event, ShortOfMemory):
            assert self._gpu is not None
            full = GpuFull(event.shortage, self._gpu)
            if not event.shortage.skips_kernel:
                raise full
            self._skipped = full
        elif isinstance(event, PhaseProgress):
            self._phase = event.phase
            self._reporter.progress(event.phase, event.fraction)
        else:
            self._compiling = event if isinstance(event, Compiling) else None

    def _overrun(self, seconds: float) -> BuildResult | None:
        silent = self._silence.seconds()
        if self._compiling and silent > self._compiling.silence:
            return self._failure(
                "build_stalled",
                f"The compiler made no progress for {self._compiling.silence:.0f} s",
                joined(
                    "Try another release or edition of TensorRT.",
                    FALLBACK,
                    "If it is only slow to compile, raise ENGINESMITH_COMPILE_STALL_SECONDS.",
                ),
                "stalled",
            )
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
                "stalled" if silent > _RUNAWAY_SECONDS else None,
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

    def _failure(
        self, code: str, event: str, fix: Fix | str, kind: Kind | None = None
    ) -> BuildResult:
        message, detail = f"{event} in the phase '{self._phase}'.", "\n".join(self._last_lines)
        finding, fault = Finding("error", code, message, fix, detail=detail or None), None
        if kind and self._compiling:
            suspect = replace(self._compiling.suspect, failure=Failure(kind))
            fault = Fault(suspect, self._compiling.target, finding)
        return BuildResult(
            error=f"{message} {fix}" + (f" Its last log lines:\n{detail}" if detail else ""),
            findings=[finding],
            fault=fault,
        )
