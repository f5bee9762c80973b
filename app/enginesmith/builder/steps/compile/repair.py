"""The middle of a build: compile the model as it is, and repair it only if that fails."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from enginesmith.backends.interface import CompileError
from enginesmith.backends.messages import without_noise
from enginesmith.builder.steps.check.baked_batch import baked_error, baked_failure
from enginesmith.builder.steps.check.inspect import batch_not_freed
from enginesmith.builder.steps.check.parsing import other_causes, parse_failure
from enginesmith.builder.steps.compile.graph import Compilation
from enginesmith.builder.steps.compile.proof import prove, run_proof_cases
from enginesmith.builder.steps.compile.retreat import narrow_until_it_builds
from enginesmith.builder.steps.context import BuildContext
from enginesmith.core.findings import Finding
from enginesmith.core.fixes import offer
from enginesmith.doctor.diagnosis.explanation import explain
from enginesmith.doctor.diagnosis.pitfalls import preventive_steps
from enginesmith.doctor.graph.outline import Outline
from enginesmith.doctor.profiles.stated_profiles import values_needed
from enginesmith.doctor.reduction.suspect import Failure, Suspect
from enginesmith.doctor.refusal import Refusal
from enginesmith.doctor.subject import Subject

if TYPE_CHECKING:
    from enginesmith.doctor.repairs import Repaired

# No one node is the cause of these.
_WHOLE_GRAPH = (
    "out_of_memory",
    "runtime_failed",
    "unsupported_opset",
    "invalid_graph",
    "batch_baked_in",
    "shape_tensor_needs_values",
)
_SHAPE_INPUT = re.compile(r"missing values for shape input tensor (\S+?)\.?(?:\s|\)|$)")


def compile_or_repair(build: BuildContext, subject: Subject) -> Compilation:
    """Leaves the engine at `build.engine`, and the repaired graph in `subject.graph`."""
    if build.recipe.repairs and (reason := prove(build, subject, subject.graph, True)):
        raise batch_not_freed(f"run as one batch, {reason} Its rows may depend on each other.")
    _avoid_pitfalls(build, subject)
    compilation = Compilation(build, subject)
    if build.job.options.precision == "model":
        _make_buildable(build, subject, compilation)
    else:
        _compile_lowered(build, subject, compilation)
    return compilation


def _avoid_pitfalls(build: BuildContext, subject: Subject) -> None:
    is_rtx = build.compiler.target.name == "tensorrt-rtx"
    if build.backend == "tensorrt" and (steps := preventive_steps(subject.outline, is_rtx)):
        from enginesmith.doctor.repairs import apply_proved

        proof = partial(prove, build, subject)
        adopt(build, subject, apply_proved(subject.graph, steps, proof, build.job.work_dir))


def _compile_lowered(build: BuildContext, subject: Subject, compilation: Compilation) -> None:
    # Most graphs need no repair, and so compile only once, at the lower precision.
    if not (parse_failure(build, subject.graph) or baked_failure(subject, subject.graph)):
        graph, findings = compilation.lower()
        if compilation.compile(graph) is None:
            build.note(*findings)
            return
    _make_buildable(build, subject, compilation)
    graph, findings = compilation.lower()
    build.note(*findings)
    if failure := compilation.compile(graph):
        hint = offer("The model builds at its own precision, with {}.", precision="model")
        found = explain(failure, Outline(graph), build.compiler.target)
        _suspect(build, subject, graph, failure, found[0])
        # Other fixes speak of the user's graph, which is not the one that failed.
        raise Refusal(*(f if f.code == "runtime_failed" else replace(f, fix=hint) for f in found))


def _make_buildable(build: BuildContext, subject: Subject, compilation: Compilation) -> None:
    failure = compilation.attempt(subject.graph)
    if failure and not subject.no_reference:
        from enginesmith.doctor.repairs import repair_model

        build.phase("repair", "The model does not build as it is. Looking for a repair.")
        proof, run_cases = partial(prove, build, subject), partial(run_proof_cases, build, subject)
        given = (compilation.attempt, proof, build.job.work_dir, run_cases)
        adopt(build, subject, repaired := repair_model(subject.graph, failure, *given))
        failure = repaired.failure
    if failure is None:
        return
    errors = _explain(build, subject, failure)
    if narrow_until_it_builds(build, subject, compilation, errors[0]):
        return
    if subject.no_reference:
        # Nothing was repaired, so the first cause may hide the plugin that is missing.
        named = {error.node for error in errors}
        more = other_causes(build, Outline(subject.graph))
        # The parser names an operator, and a node that it no longer names could be repaired.
        if any(one.op for one in failure.problems) and errors[0].node not in {e.node for e in more}:
            build.note(_not_repaired(errors[0], subject.no_reference))
        errors += [error for error in more if error.node not in named]
    _suspect(build, subject, subject.graph, failure, errors[0])
    raise Refusal(*errors)


def _not_repaired(error: Finding, reason: str) -> Finding:
    message = (
        f"Node '{error.node}' has a repair, but nothing can prove it, as ONNX Runtime cannot run "
        f"the original: {reason}"
    )
    fix = "Mend what ONNX Runtime complains of, and upload the model again."
    return Finding("warning", "repair_unproven", message, fix, error.node, op=error.op)


def adopt(build: BuildContext, subject: Subject, repaired: "Repaired") -> None:
    """Makes the repaired graph the one to compile, and records its steps."""
    build.note(*repaired.findings)
    build.recipe.repairs += repaired.steps
    subject.graph = repaired.model


def _explain(build: BuildContext, subject: Subject, failure: CompileError) -> list[Finding]:
    if error := baked_error(build, subject, failure):
        return [error]
    # Such an input may show only once a repair has let the graph parse.
    lacking = _SHAPE_INPUT.search(str(failure))
    specs = [spec for spec in subject.prober.space.specs if lacking and spec.name == lacking[1]]
    found = values_needed(specs, build.job.options)
    return found or explain(failure, Outline(subject.graph), build.compiler.target)


def _suspect(
    build: BuildContext, subject: Subject, model: Path, failure: CompileError, error: Finding
) -> None:
    if build.backend == "tensorrt" and error.code not in _WHOLE_GRAPH:
        space = subject.prober.space
        stated = [build.task.engine_profile(one.profile(space)) for one in build.recipe.profiles]
        problems = sorted(failure.problems, key=lambda p: without_noise(p.text) != error.detail)
        refused = Failure("refused", problems)
        build.suspect = Suspect("tensorrt", build.task.engine_graph(model), stated, refused)
