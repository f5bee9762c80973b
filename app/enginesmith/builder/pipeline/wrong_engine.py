"""What a build tries before it refuses an engine whose answers differ."""

from pathlib import Path

from enginesmith.builder.pipeline.compile import Compilation
from enginesmith.builder.pipeline.images import pixel_graph
from enginesmith.builder.pipeline.state import BuildContext, Subject
from enginesmith.builder.pipeline.verify import WrongEngine, verify
from enginesmith.core.findings import Finding
from enginesmith.doctor.reduction.suspect import Answers, Failure, Suspect


def verify_compiled(build: BuildContext, subject: Subject, compiled: Compilation) -> Path | None:
    """A wrong engine is compiled again with more nodes in fp32, and then without the profiles and
    the tiny sizes that nobody asked for."""
    remedies = [_raise_precision, _drop_added_profiles, _narrow]
    while True:
        noted = len(build.findings)
        try:
            return verify(build, subject, compiled.profiles, compiled.parsed.outputs)
        except WrongEngine as wrong:
            del build.findings[noted:]
            build.reporter.log(wrong.findings[0].message)
            while remedies:
                if remedies.pop(0)(build, subject, compiled, wrong.findings[0]):
                    break
            else:
                build.suspect = _wrong_engine(build, subject, compiled, wrong.findings[0])
                raise


def _raise_precision(
    build: BuildContext, subject: Subject, compiled: Compilation, error: Finding
) -> bool:
    if build.job.options.precision == "model" or error.code != "verification_failed":
        return False
    from enginesmith.builder.pipeline.fp32_retry import keep_more_in_fp32

    if finding := keep_more_in_fp32(build, subject, compiled):
        build.note(finding)
    return finding is not None


def _drop_added_profiles(
    build: BuildContext, subject: Subject, compiled: Compilation, error: Finding
) -> bool:
    return compiled.drop_added_profiles(error)


def _narrow(build: BuildContext, subject: Subject, compiled: Compilation, error: Finding) -> bool:
    return compiled.narrow(error)


def _wrong_engine(
    build: BuildContext, subject: Subject, compiled: Compilation, error: Finding
) -> Suspect:
    assert build.signature is not None
    is_lowered = build.job.options.precision != "model"
    unlowered = pixel_graph(build, subject.graph) if is_lowered else None
    failure = Failure("wrong" if error.code == "verification_failed" else "cannot_run")
    answers = Answers(build.signature, build.cases, unlowered)
    return Suspect(build.backend, compiled.compiled, compiled.profiles, failure, answers)
