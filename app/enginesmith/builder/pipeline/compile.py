"""The middle of a build: compile the model as it is, and repair it only if that fails."""

import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from enginesmith.backends.interface import CompileError, ParsedModel, Problem, RunError
from enginesmith.backends.messages import without_noise
from enginesmith.builder.pipeline.images import pixel_graph, pixel_profile
from enginesmith.builder.pipeline.inspect import batch_not_freed
from enginesmith.builder.pipeline.parsing import other_causes, parse_failure
from enginesmith.builder.pipeline.precision import lower
from enginesmith.builder.pipeline.profiles import corner_error, engine_profiles, note_retreat
from enginesmith.builder.pipeline.state import BuildContext, Subject
from enginesmith.core.findings import Finding
from enginesmith.core.profiles import Profile
from enginesmith.doctor.diagnosis.explanation import explain, locate
from enginesmith.doctor.diagnosis.hangs import preventive_steps
from enginesmith.doctor.diagnosis.warnings import require_consistent
from enginesmith.doctor.graph.outline import Outline
from enginesmith.doctor.profiles.base_sizes import guess
from enginesmith.doctor.profiles.flattening import lost_rows
from enginesmith.doctor.profiles.planning import PlannedProfile
from enginesmith.doctor.profiles.space import resized
from enginesmith.doctor.profiles.stated_profiles import values_needed
from enginesmith.doctor.proofs.equality import proof_shapes, prove_equal
from enginesmith.doctor.reduction.suspect import Failure, Suspect
from enginesmith.doctor.refusal import Refusal
from enginesmith.verification.comparison import Rule

if TYPE_CHECKING:
    from enginesmith.doctor.precision.result import Choice
    from enginesmith.doctor.repairs import Repaired

# A profile may take a copy of the weights, which a large model cannot spare.
_LARGEST_WITH_ADDED_PROFILE = 2**30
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


class _BakedBatch(CompileError):
    """The graph would compile, and then be wrong or fail at all but one batch size."""


class Compilation:
    """Leaves the engine at `build.engine`, and the repaired graph in `subject.graph`."""

    parsed: ParsedModel
    profiles: list[Profile]
    # The graph as it was compiled.
    compiled: Path

    def __init__(self, build: BuildContext, subject: Subject) -> None:
        self._build = build
        self._subject = subject
        self._space = subject.prober.space
        self._adds_profiles = True
        # The nodes whose precision was lowered.
        self.choices: list[Choice] = []

    def run(self) -> None:
        build, subject = self._build, self._subject
        if build.recipe.repairs and (reason := self.prove(subject.graph, True)):
            raise batch_not_freed(f"run as one batch, {reason} Its rows may depend on each other.")
        is_rtx = build.compiler.target.name == "tensorrt-rtx"
        if build.backend == "tensorrt" and (steps := preventive_steps(subject.outline, is_rtx)):
            from enginesmith.doctor.repairs import prevent_hangs

            self._adopt(prevent_hangs(subject.graph, steps, self.prove, build.job.work_dir))
        if build.job.options.precision == "model":
            self._make_buildable()
            return
        # Most graphs need no repair, and so compile only once, at the lower precision.
        if parse_failure(build, subject.graph) is None and self._baked(subject.graph) is None:
            graph, findings = self._lower()
            if self._compile(graph) is None:
                build.note(*findings)
                return
        self._make_buildable()
        graph, findings = self._lower()
        build.note(*findings)
        if failure := self._compile(graph):
            hint = "The model builds at its own precision, with precision=model."
            found = explain(failure, Outline(graph), build.compiler.target)
            self._suspect(graph, failure, found[0])
            # Other fixes speak of the user's graph, which is not the one that failed.
            raise Refusal(
                *(f if f.code == "runtime_failed" else replace(f, fix=hint) for f in found)
            )

    def prove(self, model: Path, row_by_row: bool) -> str | None:
        build, subject = self._build, self._subject
        base, rows = build.recipe.base, subject.prober.rows
        if base is None:
            return f"ONNX Runtime cannot run the original: {subject.no_reference}"
        shapes = proof_shapes(subject.prober, base, build.recipe.profiles, build.recipe.case_cap)
        if rows and subject.baked and not row_by_row:
            shapes = list(dict.fromkeys(resized(s, self._space.batch, rows.size) for s in shapes))
        build.reporter.log(
            f"Comparing the rewritten graph with the original at {len(shapes)} shapes"
        )
        rules = subject.rules
        if subject.precision == "int8":
            # A tie that rounds the other way moves a few values by a whole step.
            rules = {n: Rule("jumpy") if r.is_continuous else r for n, r in rules.items()}
        return prove_equal(subject.prober, model, shapes, rules, subject.proof_tolerance)

    def again_keeping(self, kept: list[str]) -> bool:
        """Whether it compiles with exactly these nodes in fp32."""
        return self._compile(self._lower(kept)[0]) is None

    def _lower(self, keep: list[str] | None = None) -> tuple[Path, list[Finding]]:
        lowered = lower(self._build, self._subject, keep)
        self.choices = lowered.choices
        return lowered.model, lowered.findings

    def _suspect(self, model: Path, failure: CompileError, error: Finding) -> None:
        build = self._build
        if build.backend == "tensorrt" and error.code not in _WHOLE_GRAPH:
            stated = (
                pixel_profile(build, one.profile(self._space)) for one in build.recipe.profiles
            )
            problems = sorted(failure.problems, key=lambda p: without_noise(p.text) != error.detail)
            refused = Failure("refused", problems)
            build.suspect = Suspect("tensorrt", pixel_graph(build, model), list(stated), refused)

    def _adopt(self, repaired: "Repaired") -> None:
        self._build.note(*repaired.findings)
        self._build.recipe.repairs += repaired.steps
        self._subject.graph = repaired.model

    def _make_buildable(self) -> None:
        failure = self._repair(self._attempt(self._subject.graph))
        if failure is None:
            return
        errors = self._explain(failure)
        if self._retreat(errors[0]):
            return
        if self._subject.no_reference:
            # Nothing was repaired, so the first cause may hide the plugin that is missing.
            named = {error.node for error in errors}
            more = other_causes(self._build, Outline(self._subject.graph))
            errors += [error for error in more if error.node not in named]
        self._suspect(self._subject.graph, failure, errors[0])
        raise Refusal(*errors)

    def _repair(self, failure: CompileError | None) -> CompileError | None:
        build, subject = self._build, self._subject
        if failure is None or subject.no_reference:
            return failure
        from enginesmith.doctor.repairs import repair_model

        build.phase("repair", "The model does not build as it is. Looking for a repair.")
        work_dir = build.job.work_dir
        repaired = repair_model(subject.graph, failure, self._attempt, self.prove, work_dir)
        self._adopt(repaired)
        return repaired.failure

    def drop_added_profiles(self, error: Finding) -> bool:
        """Compiles again without the profiles that nobody asked for, if there are any."""
        build = self._build
        asked = build.recipe.profiles[: None if build.job.options.profiles else 1]
        if len(asked) == len(self.profiles):
            return False
        build.reporter.log("Trying without the profiles that the service added")
        had_several, build.recipe.profiles = len(build.recipe.profiles) > len(asked), asked
        self._adds_profiles = False
        if not self._compile_again():
            return False
        loss = "the longest pasts and prompts are refused" if had_several else "it may be slower"
        message = (
            f"With the profiles that the service adds: {error.message} So it has none, and {loss}."
        )
        build.note(Finding("warning", "profile_narrowed", message))
        return True

    def _compile_again(self) -> bool:
        graph = self._subject.graph
        if self._build.job.options.precision != "model":
            graph, _ = self._lower(self._build.recipe.kept_in_fp32)
        return self._compile(graph) is None

    def narrow(self, error: Finding) -> bool:
        """Compiles again with less of the ranges that the service chose, if there is less."""
        recipe = self._build.recipe
        narrowed = [planned.narrowed(self._space, top=False) for planned in recipe.profiles]
        if narrowed == recipe.profiles:
            return False
        self._build.reporter.log("Trying without the smallest sizes that the service chose")
        recipe.profiles = narrowed
        if not self._compile_again():
            return False
        note_retreat(self._build, replace(error, fix=None), is_pinned=False)
        return True

    def _retreat(self, error: Finding) -> bool:
        """A range that the service chose must not be the reason why a model is refused."""
        build, subject, recipe = self._build, self._subject, self._build.recipe
        wide, pinned = recipe.profiles, self._pinned()
        freed = subject.prober.rows and not subject.baked
        if pinned == wide or parse_failure(build, subject.graph):
            return False
        options = [[one.narrowed(self._space, top) for one in wide] for top in (False, True)]
        options = ([] if subject.baked else options) + ([] if freed else [pinned])
        if subject.baked and set(self._space.batch) <= set(subject.baked.profile.chosen):
            subject.baked = subject.prober.rows = recipe.rows = None
        for index, profiles in enumerate(options):
            if profiles not in (wide, *options[:index]):
                build.reporter.log("Trying with less of the ranges that the service chose")
                recipe.profiles = profiles
                if self._attempt(subject.graph) is None:
                    note_retreat(build, error, is_pinned=profiles == pinned)
                    return True
        recipe.profiles = wide
        return False

    def _pinned(self) -> list[PlannedProfile]:
        recipe, space = self._build.recipe, self._space
        base = recipe.base or guess(space, (None,) * len(space.axes))
        places = space.batch if self._subject.baked else range(len(base))
        return [planned.pinned(space, base, places) for planned in recipe.profiles]

    def _explain(self, failure: CompileError) -> list[Finding]:
        subject = self._subject
        if not (isinstance(failure, _BakedBatch) and subject.baked and subject.prober.rows):
            # Such an input may show only once a repair has let the graph parse.
            lacking = _SHAPE_INPUT.search(str(failure))
            specs = [spec for spec in self._space.specs if lacking and spec.name == lacking[1]]
            found = [values_needed(spec) for spec in specs]
            return found or explain(failure, Outline(subject.graph), self._build.compiler.target)
        size, planned = subject.prober.rows.size, subject.baked.profile
        spans = tuple(
            (size,) * 3 if place in self._space.batch else span
            for place, span in enumerate(planned.published)
        )
        error = corner_error(subject, subject.baked, self._space.profile(planned.name, spans))
        return [
            replace(
                error,
                code="batch_baked_in",
                message=f"A batch size of {size} is baked into the graph. {error.message}",
                fix=f"Write x.shape[0] where the code has {size}, and export again. {error.fix}",
            )
        ]

    def _attempt(self, model: Path) -> CompileError | None:
        if baked := self._baked(model):
            return parse_failure(self._build, model) or baked
        return self._compile(model)

    def _baked(self, model: Path) -> CompileError | None:
        subject = self._subject
        if subject.baked is None:
            return None
        prober, sizes = subject.prober, subject.baked.sizes
        try:
            outputs = prober.reference.run(model, prober.inputs(sizes, 0))
        except RunError as error:
            node = locate(Problem(str(error)), Outline(model).written_nodes())
            return _BakedBatch([Problem(str(error), *((node.label, node.op) if node else ()))])
        # The node that makes such an output is not the one at fault, so none is blamed.
        flaw = sizes[self._space.batch[0]] > 1 and lost_rows(subject.outline, self._space, outputs)
        return _BakedBatch([Problem(flaw)]) if flaw else None

    def _compile(self, model: Path) -> CompileError | None:
        build = self._build
        profiles = engine_profiles(build, self._space)
        stated = profiles[: len(build.recipe.profiles)]
        files = (model, *self._subject.outline.weight_files)
        is_large = sum(path.stat().st_size for path in files) > _LARGEST_WITH_ADDED_PROFILE
        if is_large or not self._adds_profiles:
            profiles = stated
        build.phase("compile", f"Compiling with {build.compiler.target}")
        failure = self._compile_with(model, profiles)
        # The parser names an operator, and it never sees the profiles.
        if failure and stated != profiles and not any(one.op for one in failure.problems):
            build.reporter.log("Compiling again without the added profile for batch 1")
            return self._compile_with(model, stated)
        return failure

    def _compile_with(self, model: Path, profiles: list[Profile]) -> CompileError | None:
        build, options = self._build, self._build.job.options
        model, profiles = pixel_graph(build, model), [pixel_profile(build, p) for p in profiles]
        try:
            with build.watched(model, profiles):
                parsed = build.compiler.compile(
                    model,
                    profiles,
                    build.engine,
                    workspace_mb=options.workspace_mb,
                    refittable=options.refit,
                )
            require_consistent(parsed)
        except CompileError as error:
            return error
        self.parsed, self.profiles, self.compiled = parsed, profiles, model
        return None
