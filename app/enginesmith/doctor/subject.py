"""The model that a build examines, and what the build decides about it."""

from dataclasses import dataclass, field
from pathlib import Path

from enginesmith.core.signature import ImageInput
from enginesmith.core.targets import Backend
from enginesmith.core.tensors import TensorSpec
from enginesmith.doctor.graph.outline import Outline
from enginesmith.doctor.profiles.inputs import Style
from enginesmith.doctor.profiles.planning import BadCorner, PlannedProfile
from enginesmith.doctor.profiles.prober import COST_CAP, Prober
from enginesmith.doctor.profiles.space import Sizes, Structure
from enginesmith.doctor.proofs.reference import FixedBatch
from enginesmith.doctor.proofs.tolerances import TOLERANCES, Precision
from enginesmith.verification.comparison import Rule

# The one repair that only the engine's verification proves. A model that needs it amplifies even
# fp32's rounding past a proof's limit.
SPLIT_PRODUCTS = "products_split"


@dataclass
class Recipe:
    """Holds everything that a build decided, so that a refit can repeat it on other weights."""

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
    # By input of lengths: the input and axis whose size stands for its largest value.
    padded_axes: dict[str, tuple[str, int]] = field(default_factory=dict)
    kept_in_fp32: list[str] | None = None
    images: dict[str, ImageInput] = field(default_factory=dict)

    @property
    def proved_repairs(self) -> list[str]:
        return [step for step in self.repairs if step != SPLIT_PRODUCTS]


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
