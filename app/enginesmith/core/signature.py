"""Everything that serving needs to know about an engine, as its build established it."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

from enginesmith.core.errors import InvalidInput
from enginesmith.core.names import quoted
from enginesmith.core.picture_choices import Channels, Fit, Layout, Resample, Rounding
from enginesmith.core.pipelines import Pipeline
from enginesmith.core.profiles import Profile
from enginesmith.core.tensor_bytes import StoredTensor
from enginesmith.core.tensors import TensorSpec

# Raise this when the proofs of batching or padding get stricter. Stored builds are then rechecked.
PROOF_REVISION = 1
# Raise this when a task learns that it misread some models. Stored builds are then checked for it.
READING_REVISION = 1


@dataclass(frozen=True)
class Padding:
    """How to lengthen requests without changing their answers. All inputs share one length."""

    fills: dict[str, float]
    input_axes: dict[str, int]
    # The axes to cut back to a request's own length. A pooled output has none.
    output_axes: dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class AxisRule:
    """What the model asks of one free axis of an input, beyond the range in a profile."""

    input: str
    axis: int
    multiple_of: int = 1
    # Its size is (times * the sum of these axes + offset) // divisor: a mask over past and new
    # tokens, or a side that the model names "2*h".
    sum_of: tuple[tuple[str, int], ...] = ()
    offset: int = 0
    # It has the size of the other axes of its name, or 1.
    broadcasts: bool = False
    times: int = 1
    divisor: int = 1
    # In place of `sum_of`, for a length that the model names "h*w".
    product_of: tuple[tuple[str, int], ...] = ()


@dataclass(frozen=True)
class ImageInput:
    """An input that clients send as a picture, or as uint8 NHWC pixels in RGB or grey."""

    # With the fit "limit", both are the longest that a side may be.
    height: int
    width: int
    fit: Fit = "resize"
    crop_fraction: float = 1.0
    resample: Resample = "bilinear"
    # What the uploaded graph takes: (pixel * scale - mean) / std, in this layout and order.
    layout: Layout = "nchw"
    channels: Channels = "rgb"
    scale: float = 1 / 255
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    # The grey of a letterbox's margins.
    fill: int = 114
    # For "limit". With no `short_side`, only a picture that is too large or too small is scaled.
    short_side: int | None = None
    min_side: int = 1
    multiple_of: int = 1
    # In place of `short_side`: the size for whichever side needs the least scaling to get it.
    closest_side: int | None = None
    # Whether a picture that would pass `max_side` is scaled down, or refused.
    shrink: bool = True
    # Height, then width. In place of size / crop_fraction, as the size before a crop.
    crop_from: tuple[int, int] | None = None
    # Whose way of rounding sizes and crops to follow.
    rounding: Rounding | None = None

    @property
    def max_side(self) -> int:
        return max(self.height, self.width)

    @property
    def uncropped(self) -> tuple[int, int]:
        """Returns the height and width that a picture is scaled for, before its centre is cut."""
        fraction = self.crop_fraction
        return self.crop_from or (int(self.height / fraction), int(self.width / fraction))

    @property
    def depth(self) -> int:
        return 1 if self.channels == "grey" else 3


@dataclass(frozen=True)
class Signature:
    """Names, types and shapes are the upload's own; a backend converts to what it uses inside."""

    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    # In the engine's order.
    profiles: list[Profile]
    # Rows, along each tensor's batch axis, were shown to be independent.
    batchable: bool = False
    padding: Padding | None = None
    # Of the proofs that allowed those two.
    proof_revision: int = 0
    images: dict[str, ImageInput] = field(default_factory=dict)
    # By output: a name for each index of its last axis, trailing axes of size 1 aside.
    labels: dict[str, list[str]] = field(default_factory=dict)
    axis_rules: list[AxisRule] = field(default_factory=list)
    # An If chooses by the values of an input.
    branches_on_data: bool = False
    # A tensor's size depends on values, as NonZero's does. TensorRT then waits for the GPU mid-run.
    has_data_dependent_sizes: bool = False
    # By input: the one value that the engine was built for.
    fixed_values: dict[str, int] = field(default_factory=dict)
    # For each optional input. The engine itself takes them like any other.
    defaults: dict[str, StoredTensor] = field(default_factory=dict)
    # The family of tasks that serves it, and what that stored. None for plain tensors.
    family: str | None = None
    task: dict[str, Any] = field(default_factory=dict)
    # Of the tasks that read the model, and of those that last looked for a misreading.
    reading_revision: int = 0
    reading_checked: int = 0
    # By input: the output that a sequence's next step gets there.
    states: dict[str, str] = field(default_factory=dict)
    # The ONNX file's, as a Python literal.
    metadata: str | None = None
    # A pipeline has no profiles, and only the inputs and outputs that it declares.
    pipeline: Pipeline | None = None

    @property
    def awaits_proof(self) -> bool:
        """Tells whether weaker proofs than today's made it batchable."""
        return self.batchable and self.proof_revision < PROOF_REVISION

    @property
    def shares_runs(self) -> bool:
        return self.batchable and not self.awaits_proof

    def unshared(self) -> "Signature":
        return replace(self, batchable=False, padding=None)

    def as_proved(self) -> "Signature":
        """Returns it without any batching or padding that awaits proof."""
        return self.unshared() if self.awaits_proof else self

    @property
    def batches_first_axis(self) -> bool:
        """Tells whether every tensor has its batch first, as Triton's protocol assumes."""
        tensors = (*self.inputs, *self.outputs)
        return self.batchable and all(spec.batch_axis == 0 for spec in tensors)

    def stated_profiles(self) -> list[Profile]:
        return [profile for profile in self.profiles if not profile.added]


def reading_revision_after(earlier: Signature | None) -> int:
    """Returns a new build's revision. A refit or a repeat reads its model as the `earlier` did."""
    return earlier.reading_revision if earlier and earlier.family else READING_REVISION


def check_input_names(signature: Signature, given: Collection[str]) -> None:
    expected = [spec.name for spec in signature.inputs]
    if len(given) == len(expected) and all(name in given for name in expected):
        return
    takes = ", ".join(
        f"'{spec.name}' ({'optional, ' * spec.optional}{spec.datatype} {list(spec.shape)})"
        for spec in signature.inputs
    )
    if unknown := [name[:80] for name in given if name not in expected]:
        message = f"There is no input {quoted(unknown[:8])}. The model expects {takes}."
        raise InvalidInput(message, "unknown_input")
    if missing := [s.name for s in signature.inputs if s.name not in given and not s.optional]:
        raise InvalidInput(
            f"Input {quoted(missing)} is missing. The model expects {takes}.", "missing_input"
        )
