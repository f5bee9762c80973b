"""What the steps of one build are given, and what they leave."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from enginesmith.backends.interface import BackendConfig
from enginesmith.core.findings import Finding, Verification
from enginesmith.core.options.build import BuildOptions
from enginesmith.core.signature import Signature
from enginesmith.core.targets import Target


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


@dataclass(frozen=True)
class BuildResult:
    """A build failed if it has an `error`; it then keeps whatever it had learned."""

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


class PhaseProgress(msgspec.Struct, tag=True):
    phase: str
    fraction: float


class Finished(msgspec.Struct, tag=True):
    result: BuildResult


@dataclass(frozen=True)
class ChildTask:
    job: BuildJob
    # For PhaseProgress and Finished. The log is whatever the child prints.
    events_fd: int
