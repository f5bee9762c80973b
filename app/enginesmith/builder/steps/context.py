"""What the steps of one build share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from enginesmith.backends.interface import Compiler, Reporter
from enginesmith.builder.job import BuildJob, Compiled, Compiling, Event
from enginesmith.core.findings import Finding, Verification
from enginesmith.core.profiles import Profile
from enginesmith.core.signature import ImageInput, Signature
from enginesmith.core.speed import Speed
from enginesmith.core.targets import Backend
from enginesmith.core.tensors import Arrays, TensorSpec
from enginesmith.doctor.graph.outline import Outline
from enginesmith.doctor.profiles.inputs import Style
from enginesmith.doctor.profiles.planning import BadCorner, PlannedProfile
from enginesmith.doctor.profiles.prober import COST_CAP, Prober
from enginesmith.doctor.profiles.space import Sizes, Structure
from enginesmith.doctor.proofs.reference import FixedBatch, Reference
from enginesmith.doctor.proofs.tolerances import TOLERANCES, Precision
from enginesmith.doctor.reduction.suspect import Failure, Suspect
from enginesmith.system.stalls import allowed_silence
from enginesmith.tasks.detection.build.head import Head
from enginesmith.tasks.detection.spec import Detector
from enginesmith.tasks.text.spec import TextModel
from enginesmith.verification.comparison import Rule


@dataclass
class Recipe:
    """Everything that a build decided, so that a refit can repeat it on other weights."""

    backend: Backend
    # For inputs that declare none.
    ranks: dict[str, int] = field(default_factory=dict)
    inputs: list[TensorSpec] = field(default_factory=list)
    valued: list[str] = field(default_factory=list)
    misleading_axes: list[tuple[str, int]] = field(default_factory=list)
    profiles: list[PlannedProfile] = field(default_factory=list)
    # Sizes that the original runs. None if ONNX Runtime cannot run it.
    base: Sizes | None = None
    style: Style = "wide"
    rows: FixedBatch | None = None
    # The largest case to compare, in the units of `Space.cost`.
    case_cap: int = COST_CAP
    repairs: list[str] = field(default_factory=list)
    structure: Structure | None = None
    fixed_values: dict[str, int] = field(default_factory=dict)
    kept_in_fp32: list[str] | None = None
    images: dict[str, ImageInput] = field(default_factory=dict)


@dataclass
class BuildContext:
    """One try at a job, on one backend."""

    job: BuildJob
    reporter: Reporter
    reference: Reference
    compiler: Compiler
    recipe: Recipe
    upload: Outline
    # To the process that watches this one.
    announce: Callable[[Event], None]
    findings: list[Finding] = field(default_factory=list)
    signature: Signature | None = None
    verification: Verification | None = None
    labels: dict[str, list[str]] = field(default_factory=dict)
    speed: Speed | None = None
    text: TextModel | None = None
    # The shortest text's, with the special ones.
    fewest_tokens: int = 0
    # Both for task=detect.
    detector: Detector | None = None
    head: Head | None = None
    # By optional input.
    defaults: Arrays = field(default_factory=dict)
    # Set with a refusal that a smaller graph might show too.
    suspect: Suspect | None = None

    @property
    def backend(self) -> Backend:
        return self.recipe.backend

    @property
    def engine(self) -> Path:
        return self.job.work_dir / "engine"

    @property
    def cases(self) -> Path:
        return self.job.work_dir / f"{self.backend}-cases.npz"

    @property
    def can_run(self) -> bool:
        return self.backend == "onnxruntime" or self.job.config.gpu

    def phase(self, name: str, line: str) -> None:
        self.reporter.progress(name, 0.0)
        self.reporter.log(line)

    @contextmanager
    def watched(self, model: Path, profiles: list[Profile]) -> Iterator[None]:
        """For a call to the compiler, which may never come back."""
        silence = allowed_silence(self.job.stall_seconds, self.upload.bytes, len(self.upload.nodes))
        suspect = Suspect(self.backend, model, profiles, Failure("stalled"))
        self.announce(Compiling(suspect, self.compiler.target, silence))
        try:
            yield
        finally:
            self.announce(Compiled())

    def note(self, *findings: Finding) -> None:
        for finding in findings:
            if finding not in self.findings:
                self.findings.append(finding)
                self.reporter.log(f"{finding.severity} [{finding.code}] {finding.message}")


@dataclass
class Subject:
    """The model under examination."""

    outline: Outline
    # What will be compiled, before any change of precision. It starts as the upload.
    graph: Path
    prober: Prober
    rules: dict[str, Rule]
    precision: Precision
    # Why ONNX Runtime cannot run the original, if it cannot.
    no_reference: str | None = None
    # A corner that the original cannot run because a batch size is baked into it.
    baked: BadCorner | None = None

    @property
    def proof_tolerance(self) -> float:
        return TOLERANCES[self.precision].proof
