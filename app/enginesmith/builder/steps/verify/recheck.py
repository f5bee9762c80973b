"""Checks a build of an older release again: how its task read the model, and its batching."""

from dataclasses import replace

from enginesmith.builder.job import BuildResult, RecheckSource
from enginesmith.builder.steps.check.inspect import examine
from enginesmith.builder.steps.compile.refit import repeat_repairs
from enginesmith.builder.steps.context import BuildContext
from enginesmith.builder.steps.verify.batchability import with_batching_rechecked
from enginesmith.core.findings import Finding
from enginesmith.core.signature import READING_REVISION


def recheck(build: BuildContext, earlier: RecheckSource) -> BuildResult:
    """Returns the build's signature as it should be, and a finding for each fault."""
    signature = replace(earlier.signature, reading_checked=READING_REVISION)
    is_old = signature.reading_revision < READING_REVISION
    causes = list(build.task.misreadings(signature)) if is_old else []
    if signature.awaits_proof:
        subject = examine(build, build.upload)
        repeat_repairs(build, subject)
        build.findings.clear()  # The build has these already.
        signature = with_batching_rechecked(build, subject, signature)
    build.note(*(Finding("warning", "misread", message, fix) for message, fix in causes))
    return BuildResult(findings=build.findings, signature=signature)
