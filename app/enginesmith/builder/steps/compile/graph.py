"""Compiles one graph, at the build's precision and with its profiles."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from enginesmith.backends.interface import CompileError, ParsedModel
from enginesmith.builder.steps.check.baked_batch import baked_failure
from enginesmith.builder.steps.check.parsing import parse_failure
from enginesmith.builder.steps.check.profiles import engine_profiles
from enginesmith.builder.steps.compile.alongside import alongside
from enginesmith.builder.steps.compile.precision import lower
from enginesmith.builder.steps.context import BuildContext
from enginesmith.builder.steps.verify.batchability import prove_on_reference
from enginesmith.core.findings import Finding
from enginesmith.core.profiles import Profile
from enginesmith.doctor.diagnosis.warnings import require_consistent
from enginesmith.doctor.subject import Subject

if TYPE_CHECKING:
    from enginesmith.doctor.precision.result import Choice

# A profile may take a copy of the weights, which a large model cannot spare.
_LARGEST_WITH_ADDED_PROFILE = 2**30
# The proofs and the compiler each hold copies of the weights.
_LARGEST_WITH_EARLY_PROOFS = 2**29


class Compilation:
    """Compiles a build's graphs.

    Its fields describe the last compile that succeeded, whose engine is at `build.engine`.
    """

    parsed: ParsedModel
    profiles: list[Profile]
    # The graph as it was compiled.
    compiled: Path

    def __init__(self, build: BuildContext, subject: Subject) -> None:
        self._build = build
        self._subject = subject
        self.adds_profiles = True
        self._is_first = True
        # The nodes whose precision was lowered.
        self.choices: list[Choice] = []

    def lower(self, keep: list[str] | None = None) -> tuple[Path, list[Finding]]:
        lowered = lower(self._build, self._subject, keep)
        self.choices = lowered.choices
        return lowered.model, lowered.findings

    def attempt(self, model: Path) -> CompileError | None:
        """Compiles a graph, and returns its failure, if any.

        A graph that would compile, but runs only one batch size, fails too.
        """
        if baked := baked_failure(self._subject, model):
            return parse_failure(self._build, model) or baked
        return self.compile(model)

    def again(self) -> bool:
        """Tells whether the same graph compiles with the profiles that the recipe now has."""
        if self._build.job.options.precision == "model":
            return self.compile(self._subject.graph) is None
        return self.again_keeping(self._build.recipe.kept_in_fp32)

    def again_keeping(self, kept: list[str] | None) -> bool:
        """Tells whether it compiles with exactly these nodes in fp32."""
        return self.compile(self.lower(kept)[0]) is None

    def compile(self, model: Path) -> CompileError | None:
        build = self._build
        profiles = engine_profiles(build, self._subject.prober.space)
        stated = profiles[: len(build.recipe.profiles)]
        files = (model, *self._subject.outline.weight_files)
        is_large = sum(path.stat().st_size for path in files) > _LARGEST_WITH_ADDED_PROFILE
        if is_large or not self.adds_profiles:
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
        model, profiles = (
            build.task.engine_graph(model),
            [build.task.engine_profile(p) for p in profiles],
        )
        try:
            with self._early_proofs(), build.watched(model, profiles):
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

    def _early_proofs(self) -> AbstractContextManager[None]:
        """Proves batching beside the first compile. Later ones try graphs that may not be kept."""
        build, subject = self._build, self._subject
        is_first, self._is_first = self._is_first, False
        if not is_first or subject.no_reference or build.upload.bytes > _LARGEST_WITH_EARLY_PROOFS:
            return nullcontext()
        return alongside(lambda: prove_on_reference(build, subject))
