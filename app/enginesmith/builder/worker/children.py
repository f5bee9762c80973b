"""The children of one build: the first, a fallback if that one dies, and the fault's search."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from enginesmith.backends.interface import Reporter
from enginesmith.builder.fallback import SECOND_TRY, after_fallback, may_fall_back
from enginesmith.builder.job import BuildJob, BuildResult
from enginesmith.builder.offers import with_helpful_offers
from enginesmith.builder.worker.build_process import GpuFull, Limits, run_in_child
from enginesmith.builder.worker.gpu_wait import build_when_gpu_has_room, waited_in_vain
from enginesmith.builder.worker.precisions import build_fastest
from enginesmith.core.targets import Gpu

# For what a search does between two looks at its clock, such as writing a large graph.
_SEARCH_GRACE_SECONDS = 120


def run_job(
    job: BuildJob,
    reporter: Reporter,
    limits: Limits,
    gpu: Gpu | None = None,
    checkpoint: Callable[[], None] = lambda: None,
) -> BuildResult:
    """Builds the job. `checkpoint` is called several times a second, and may raise to end that."""
    job = replace(job, stall_seconds=limits.stall_seconds, reduce_seconds=limits.reduce_seconds)
    build = partial(
        build_when_gpu_has_room,
        build=partial(_build, reporter=reporter, limits=limits, gpu=gpu, checkpoint=checkpoint),
        reporter=reporter,
        wait_seconds=limits.gpu_wait_seconds,
        checkpoint=checkpoint,
    )
    try:
        if job.options.precision == "auto":
            job, result = build_fastest(job, build, reporter)
        else:
            result = build(job)
    except GpuFull as full:
        return waited_in_vain(full, limits.gpu_wait_seconds)
    if limits.reduce_seconds and _needs_search(job, result):
        limits = replace(limits, seconds=limits.reduce_seconds + _SEARCH_GRACE_SECONDS)
        searched = run_in_child(job, reporter, limits, gpu, checkpoint, failed=result)
        result = searched if searched.reproducer else result
    return with_helpful_offers(job, result)


def _needs_search(job: BuildJob, result: BuildResult) -> bool:
    """Tells whether cutting the graph down would add enough to be waited for."""
    if (fault := result.fault) is None:
        return False
    if not result.error:  # The model serves, after a fallback.
        return not fault.finding.node
    return job.wants_reproducer or not fault.is_explained


def _build(
    job: BuildJob,
    reporter: Reporter,
    limits: Limits,
    gpu: Gpu | None,
    checkpoint: Callable[[], None],
) -> BuildResult:
    result = run_in_child(job, reporter, limits, gpu, checkpoint)
    # The child falls back by itself, unless TensorRT takes it down.
    if may_fall_back(job) and _died(result):
        reporter.log(SECOND_TRY)
        # It may have been CUDA that crashed, so the last try has no GPU.
        for device in dict.fromkeys((gpu, None)):
            second = run_in_child(_fallback(job, device), reporter, limits, device, checkpoint)
            if not _died(second):
                break
        result = after_fallback(result, second)
    return result


def _died(result: BuildResult) -> bool:
    codes = ("build_crashed", "build_stalled", "build_memory_limit")
    return any(finding.code in codes for finding in result.findings)


def _fallback(job: BuildJob, gpu: Gpu | None) -> BuildJob:
    return replace(
        job,
        options=replace(job.options, backend="onnxruntime"),
        work_dir=Path(tempfile.mkdtemp(dir=job.work_dir)),
        config=replace(job.config, gpu=gpu is not None),
    )
