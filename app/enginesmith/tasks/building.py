"""What a build asks of a task. Each family's `build.steps` fills this in, as `BUILD`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from enginesmith.core.findings import Finding
from enginesmith.core.fixes import Fix
from enginesmith.core.profiles import Profile, Range
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import Arrays, TensorSpec
from enginesmith.doctor.graph.outline import Outline
from enginesmith.doctor.profiles.planning import PlannedProfile
from enginesmith.doctor.profiles.prober import Prober
from enginesmith.doctor.profiles.space import Space
from enginesmith.doctor.proofs.reference import Reference
from enginesmith.doctor.subject import Recipe, Subject
from enginesmith.options.build import BuildOptions
from enginesmith.tasks import FAMILIES, import_part
from enginesmith.verification.comparison import Rule


@dataclass(frozen=True)
class TaskJob:
    """The part of a build that a task may use."""

    options: BuildOptions
    recipe: Recipe
    upload: Outline
    labels: Path | None
    tokenizer: Path | None
    work_dir: Path
    # A refit's recipe is settled already.
    is_refit: bool
    note: Callable[[Finding], None]
    log: Callable[[str], None]
    # Of the build that this one refits, rechecks or repeats for another host. Nobody asked for
    # other answers, so a family reads the model as that build did.
    earlier: Signature | None = None


class TaskBuild:
    """Builds a model that takes and gives plain tensors. A family overrides what differs.

    The methods stand in the order of a build. The checks and proofs all run on the graph that
    `adapt_upload` returns. Only the engine has the inputs and outputs that `engine_graph` adds.
    """

    # It reads the labels file itself, so that file need not match an output.
    reads_labels = False

    def __init__(self, job: TaskJob) -> None:
        self.job = job

    @staticmethod
    def claims(job: TaskJob) -> bool:
        """Tells whether this family builds the job."""
        raise NotImplementedError

    def adapt_upload(self, outline: Outline, defaults: Arrays) -> Outline:
        """Returns the graph that all later steps take for the upload."""
        return outline

    def declare_inputs(self, outline: Outline) -> dict[str, dict[str, Range]]:
        """Settles the recipe's inputs, and returns the stated profiles in the upload's terms."""
        return self.job.options.profiles

    def adapt_sample(self, sample: Arrays) -> Arrays:
        """Returns the sample in the upload's terms."""
        return sample

    def open_prober(
        self, reference: Reference, model: Path, space: Space, sample: Arrays | None
    ) -> Prober:
        """Returns what makes up inputs, and runs the upload on them."""
        return Prober(reference, model, space, sample)

    def adapt_profile(self, space: Space, planned: PlannedProfile) -> PlannedProfile:
        """Fits the sizes that the service chose to those that the task will send."""
        return planned

    def settle(self, subject: Subject) -> None:
        """Checks that the model suits the task. Nothing has compiled, so a refusal is quick."""

    def engine_graph(self, graph: Path) -> Path:
        """Returns the graph to compile."""
        return graph

    def engine_profile(self, profile: Profile) -> Profile:
        return profile

    def engine_inputs(self, inputs: Arrays) -> Arrays:
        """Returns what the engine takes in place of the upload's `inputs`."""
        return inputs

    def upload_inputs(self, inputs: Arrays) -> Arrays:
        """Undoes `engine_inputs`."""
        return inputs

    def engine_outputs(self, outputs: Arrays) -> Arrays:
        """Returns what to expect of the engine, where the upload gave `outputs`."""
        return outputs

    def engine_rules(self, rules: dict[str, Rule]) -> dict[str, Rule]:
        """Returns how each of the engine's outputs may differ, given the rules for the upload's."""
        return rules

    def known_scales(self) -> dict[str, float]:
        """Returns the range of each output whose probed values may not show it."""
        return {}

    def own_outputs(self, reported: Sequence[TensorSpec]) -> list[TensorSpec] | None:
        """Describes the engine's outputs, if they are not the upload's."""
        return None

    def describe(self, signature: Signature, space: Space) -> Signature:
        """Puts the signature in the engine's terms, and adds what serving needs."""
        return signature

    def misreadings(self, stored: Signature) -> Iterable[tuple[str, Fix | str]]:
        """Tells why an older release's build gives wrong answers, and what to do about each cause.

        It is called alone, with the stored graph as `job.upload`.
        """
        return ()


def task_build(job: TaskJob) -> TaskBuild:
    """Returns the build of the first family that claims the job."""
    builds: list[type[TaskBuild]] = [import_part(name, "build.steps").BUILD for name in FAMILIES]
    return next((build for build in builds if build.claims(job)), TaskBuild)(job)
