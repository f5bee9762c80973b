"""What the parser alone can tell of a graph, which is far quicker than a compile."""

from pathlib import Path

from enginesmith.backends.interface import CompileError
from enginesmith.builder.steps.context import BuildContext
from enginesmith.core.findings import Finding
from enginesmith.doctor.diagnosis.explanation import explain
from enginesmith.doctor.graph.outline import Outline


def other_causes(build: BuildContext, outline: Outline) -> list[Finding]:
    """Finds the nodes that would fail next, and that no repair mends, in a model that was refused
    early."""
    failure = parse_failure(build, outline.path)
    if failure is None:
        return []
    from enginesmith.doctor.repairs import repair_model

    # Nothing is built from these rewrites, so they need no proof.
    repaired = repair_model(
        outline.path,
        failure,
        lambda model: parse_failure(build, model),
        lambda *_: None,
        build.job.work_dir,
    )
    if repaired.failure is None:
        return []
    found = explain(repaired.failure, Outline(repaired.model), build.compiler.target)
    return [finding for finding in found if finding.node]


def parse_failure(build: BuildContext, model: Path) -> CompileError | None:
    try:
        with build.watched(model, []):
            build.compiler.parse(model)
    except CompileError as error:
        return error
    return None
