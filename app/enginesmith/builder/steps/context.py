"""What the steps of one build share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from enginesmith.backends.interface import Compiler, Reporter
from enginesmith.builder.job import BuildJob, Compiled, Compiling, Event
from enginesmith.core.findings import Finding, Verification
from enginesmith.core.profiles import Profile
from enginesmith.core.signature import Padding, Signature
from enginesmith.core.speed import Speed
from enginesmith.core.targets import Backend
from enginesmith.core.tensors import Arrays
from enginesmith.doctor.graph.outline import Outline
from enginesmith.doctor.profiles.prober import Prober
from enginesmith.doctor.proofs.reference import Reference
from enginesmith.doctor.reduction.suspect import Failure, Suspect
from enginesmith.doctor.subject import Recipe
from enginesmith.system.stalls import allowed_silence
from enginesmith.tasks.building import TaskBuild, TaskJob, task_build


@dataclass(frozen=True)
class BatchingProof:
    """What the proofs of batching and padding have shown."""

    # By output. None if requests may not share a run.
    batch_axes: dict[str, int] | None
    padding: Padding | None = None
    findings: list[Finding] = field(default_factory=list)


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
    # By optional input.
    defaults: Arrays = field(default_factory=dict)
    # Set with a refusal that a smaller graph might show too.
    suspect: Suspect | None = None
    onnxruntime_may_load: bool = True
    # By the graph and the recipe that they hold for.
    proofs: dict[str, BatchingProof] = field(default_factory=dict)
    # Of the job's tries so far, so that a fallback need not run the original again.
    probers: list[Prober] = field(default_factory=list)
    task: TaskBuild = field(init=False)

    def __post_init__(self) -> None:
        job = self.job
        self.task = task_build(
            TaskJob(
                job.options,
                self.recipe,
                self.upload,
                job.labels,
                job.tokenizer,
                job.work_dir,
                job.earlier is not None,
                self.note,
                self.reporter.log,
                job.earlier_signature,
            )
        )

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
        """Tells the worker of a call to the compiler, which may never come back."""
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
