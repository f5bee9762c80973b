"""What the steps of one build are given, and what they leave."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from enginesmith.backends.interface import BackendConfig, Shortage
from enginesmith.core.findings import Finding, Verification
from enginesmith.core.signature import Signature
from enginesmith.core.speed import PrecisionCandidate, Speed
from enginesmith.core.targets import Target
from enginesmith.doctor.reduction.suspect import Suspect
from enginesmith.options.build import BuildOptions
from enginesmith.system.settings import Settings


@dataclass(frozen=True)
class RecheckSource:
    """The build of an older release that is checked again."""

    signature: Signature
    recipe: dict[str, Any]


@dataclass(frozen=True)
class RefitSource:
    """The build whose engine gets new weights."""

    engine: Path
    signature: Signature
    recipe: dict[str, Any]


@dataclass(frozen=True)
class BuildJob:
    # A plain file, with its external weights at the paths that the graph names. Never altered.
    model: Path
    options: BuildOptions
    # An empty folder that belongs to this build.
    work_dir: Path
    config: BackendConfig
    sample: Path | None = None
    refit: RefitSource | None = None
    labels: Path | None = None
    tokenizer: Path | None = None
    examples: Path | None = None
    stall_seconds: float = Settings.compile_stall_seconds
    reduce_seconds: float = Settings.reduce_seconds
    # The graph is cut down to a reproducer even if the failing node is known.
    wants_reproducer: bool = False
    # Warm shapes are otherwise timed by the first runner, which warms them anyway.
    times_lanes: bool = False
    # With it, nothing compiles.
    recheck: RecheckSource | None = None
    # Of the build that this one repeats, for another host or as a repair.
    repeated: Signature | None = None

    @property
    def has_real_inputs(self) -> bool:
        return bool(self.sample or self.examples)

    @property
    def earlier(self) -> RefitSource | RecheckSource | None:
        """The finished build whose recipe this job follows."""
        return self.refit or self.recheck

    @property
    def earlier_signature(self) -> Signature | None:
        return self.earlier.signature if self.earlier else self.repeated


@dataclass(frozen=True)
class Fault:
    """A failure whose graph can be cut down, and the error that tells of it."""

    suspect: Suspect
    target: Target
    finding: Finding

    @property
    def is_explained(self) -> bool:
        """Tells whether the parser or a rule has named the node that a compile refused."""
        failure = self.suspect.failure
        is_known = self.finding.code != "build_failed" or any(one.op for one in failure.problems)
        return failure.kind == "refused" and bool(self.finding.node) and is_known


@dataclass(frozen=True)
class BuildResult:
    """Holds what a build made and found.

    A build failed if it has an `error`; it then keeps whatever it had learned.
    """

    error: str | None = None
    findings: list[Finding] = field(default_factory=list)
    # After a fallback, its backend is not the one that the options name.
    target: Target | None = None
    signature: Signature | None = None
    verification: Verification | None = None
    engine: Path | None = None
    # The graph as compiled: one file, or a zip above 2 GB. It may be the job's own model.
    onnx: Path | None = None
    # Inputs and expected outputs, for a runner's lanes and for an engine not yet verified.
    reference: Path | None = None
    # The rewrites that were made, so that a refit can repeat them.
    recipe: dict[str, Any] = field(default_factory=dict)
    fault: Fault | None = None
    # A zip. A build that fell back may have one too.
    reproducer: Path | None = None
    speed: Speed | None = None
    # With precision=auto.
    precisions: list[PrecisionCandidate] | None = None
    # False once ONNX Runtime has refused to load the upload, which no fallback would change.
    onnxruntime_may_load: bool = True


class PhaseProgress(msgspec.Struct, tag=True):
    phase: str
    fraction: float


class Compiling(msgspec.Struct, tag=True):
    """Names the graph that is about to be compiled.

    Should the child now die or fall silent for `silence` seconds, this graph is the cause.
    """

    suspect: Suspect
    target: Target
    silence: float


class Compiled(msgspec.Struct, tag=True):
    pass


class ShortOfMemory(msgspec.Struct, tag=True):
    shortage: Shortage


class Finished(msgspec.Struct, tag=True):
    result: BuildResult


Event = PhaseProgress | Compiling | Compiled | ShortOfMemory | Finished


@dataclass(frozen=True)
class ChildTask:
    job: BuildJob
    # For each Event. The log is whatever the child prints.
    events_fd: int
    # With it, the child builds nothing, and searches for this result's fault.
    failed: BuildResult | None = None
