"""precision=auto: builds each precision in a child of its own, and keeps the fastest."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from enginesmith.backends.interface import Reporter
from enginesmith.builder.job import BuildJob, BuildResult
from enginesmith.builder.worker.build_process import KERNELS_SKIPPED
from enginesmith.core.findings import Finding
from enginesmith.core.speed import Precision, PrecisionCandidate, speedup

# Timings vary by about this much, and accuracy is not given up for noise.
LEAST_GAIN = 1.05

_LOWER: tuple[Precision, ...] = ("fp16", "int8")


def build_fastest(
    job: BuildJob, build: Callable[[BuildJob], BuildResult], reporter: Reporter
) -> tuple[BuildJob, BuildResult]:
    """Returns the fastest result, with the job that it came from."""
    if job.refit:  # Its engine has the precision that was chosen then.
        kept = job.refit.recipe["precision"]
        job = _at(job, kept)
        return job, _chosen(build(job), [PrecisionCandidate(kept, chosen=True)])
    reporter.log("precision=auto: building at the model's own precision")
    own = build(own_job := _at(job, "model"))
    if own.error:
        return own_job, own
    if own.target and own.target.backend == "tensorrt":
        job = replace(job, options=replace(job.options, fallback=False))
    built, rows = {"model": (own_job, own)}, [_row("model", own, own)]
    for precision in _LOWER:
        if reason := _why_not_tried(job, precision, own):
            rows.append(PrecisionCandidate(precision, reason=reason))
            continue
        reporter.log(f"precision=auto: building at {precision}")
        lowered = _at(job, precision)
        built[precision] = lowered, build(lowered)
        rows.append(_row(precision, built[precision][1], own))
    rows = choose(rows)
    winner = next(row for row in rows if row.chosen)
    job, result = built[winner.precision]
    finding = _finding(winner, rows)
    reporter.log(finding.message)
    # A precision may have lost only because its kernels were skipped.
    skipped = [f for _, one in built.values() for f in one.findings if f.code == KERNELS_SKIPPED]
    findings = list(dict.fromkeys((*result.findings, *skipped[:1], finding)))
    return job, _chosen(replace(result, findings=findings), rows)


def choose(rows: list[PrecisionCandidate]) -> list[PrecisionCandidate]:
    """Chooses a precision.

    `rows` go from the model's own precision to the lowest. One with a reason is out.
    """
    best = rows[0]
    for row in rows[1:]:
        if not row.reason and (row.speedup or 0) >= LEAST_GAIN * (best.speedup or 1):
            best = row

    def why_not(row: PrecisionCandidate) -> str:
        is_faster = (row.speedup or 0) > (best.speedup or 1)
        gain = f"less than {LEAST_GAIN - 1:.0%} faster" if is_faster else "no faster"
        return row.reason or f"It is {gain} than {_name(best)}."

    return [
        replace(row, chosen=True, reason=None) if row is best else replace(row, reason=why_not(row))
        for row in rows
    ]


def _at(job: BuildJob, precision: Precision) -> BuildJob:
    return replace(
        job,
        options=replace(job.options, precision=precision),
        work_dir=Path(tempfile.mkdtemp(dir=job.work_dir)),
        times_lanes=True,
    )


def _why_not_tried(job: BuildJob, precision: Precision, own: BuildResult) -> str | None:
    if not (own.speed and own.speed.timings):
        cause = own.verification and own.verification.reason
        return f"It was not built, as the engine could not be timed here. {cause or ''}".strip()
    if precision == "int8" and not job.has_real_inputs:
        return "It was not built, as int8 calibrates on real inputs and the upload has no sample."
    return None


def _row(precision: Precision, result: BuildResult, own: BuildResult) -> PrecisionCandidate:
    timings, verification = result.speed.timings if result.speed else [], result.verification
    gain = speedup(timings, own.speed.timings if own.speed else [])
    reason = result.error
    if not reason and not (verification and verification.passed):
        reason = "It could not be verified."
    elif not reason and _serves_less(result, own):
        reason = "It takes other shapes than the model's own precision, or does not batch."
    elif not reason and gain is None:
        reason = "It could not be timed."
    error = verification.max_abs_error if verification else None
    size = result.engine.stat().st_size if result.engine else None
    return PrecisionCandidate(precision, False, reason, gain, error, size, timings)


def _serves_less(result: BuildResult, own: BuildResult) -> bool:
    """Tells whether a build takes fewer requests than the one at the model's own precision.

    A build narrows the ranges that it chose, if it does not compile with them.
    """
    assert result.signature is not None
    assert own.signature is not None
    lost_batching = own.signature.batchable and not result.signature.batchable
    return lost_batching or result.signature.stated_profiles() != own.signature.stated_profiles()


def _chosen(result: BuildResult, rows: list[PrecisionCandidate]) -> BuildResult:
    precision = next(row.precision for row in rows if row.chosen)
    return replace(result, precisions=rows, recipe=result.recipe | {"precision": precision})


def _finding(winner: PrecisionCandidate, rows: list[PrecisionCandidate]) -> Finding:
    gain = f", at {winner.speedup:.3g} times the speed" if winner is not rows[0] else ""
    message = f"precision=auto chose {_name(winner)}{gain}."
    if not winner.timings:
        message += " Nothing could be timed on this host, so no other was tried."
        return Finding("warning", "precision_chosen", message, "Build on a host that can run it.")
    return Finding("info", "precision_chosen", message)


def _name(row: PrecisionCandidate) -> str:
    return "the model's own precision" if row.precision == "model" else row.precision
