"""Decides again whether requests may share a run, for a build of a release with weaker proofs."""

from enginesmith.builder.job import BuildResult, RecheckSource
from enginesmith.builder.steps.check.inspect import examine
from enginesmith.builder.steps.compile.refit import repeat_repairs
from enginesmith.builder.steps.context import BuildContext
from enginesmith.builder.steps.verify.batchability import with_batching_rechecked


def recheck(build: BuildContext, earlier: RecheckSource) -> BuildResult:
    """Returns the build's signature as it should be, and a finding for whatever it loses."""
    subject = examine(build, build.upload)
    repeat_repairs(build, subject)
    build.findings.clear()  # The build has these already.
    signature = with_batching_rechecked(build, subject, earlier.signature)
    return BuildResult(findings=build.findings, signature=signature)
