"""Repeats a build until its GPU has the memory that it needs, or the wait is over."""

import shutil
import time
from collections.abc import Callable

from enginesmith.backends.interface import Reporter
from enginesmith.builder.job import BuildJob, BuildResult
from enginesmith.builder.worker.build_process import GpuFull
from enginesmith.core.findings import Finding
from enginesmith.doctor.refusal import summarize

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 60.0
_TICK_SECONDS = 0.2


def build_when_gpu_has_room(
    job: BuildJob,
    build: Callable[[BuildJob], BuildResult],
    reporter: Reporter,
    wait_seconds: float,
    checkpoint: Callable[[], None],
) -> BuildResult:
    """Raises GpuFull if the GPU is still full `wait_seconds` after it was first found so."""
    pause, deadline = _FIRST_PAUSE_SECONDS, None
    while True:
        try:
            return build(job)
        except GpuFull as full:
            deadline = deadline or time.monotonic() + wait_seconds
            pause = min(pause, deadline - time.monotonic())
            if pause <= 0:
                raise
            reporter.progress("check", 0.0)
            reporter.log(f"{full} The build starts again in {pause:.0f} s.")
        shutil.rmtree(job.work_dir)
        job.work_dir.mkdir()
        resume_at = time.monotonic() + pause
        while time.monotonic() < resume_at:
            checkpoint()
            time.sleep(_TICK_SECONDS)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def waited_in_vain(full: GpuFull, wait_seconds: float) -> BuildResult:
    finding = Finding(
        "error",
        "gpu_full",
        f"{full} The build waited {wait_seconds:g} s for more.",
        "Unload models or stop other programs there (nvidia-smi lists them), and build again. "
        "Or state smaller sizes, or set a GPU aside with ENGINESMITH_BUILD_GPUS.",
        detail=full.shortage.detail,
    )
    return BuildResult(summarize([finding]), [finding])
