"""Describes what a build made of a model, for the service's replies and `enginesmith check`.

The types here and in `schemas` are also those of the Python client's results.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, NotRequired, TypeVar, cast

from pydantic import Field
from typing_extensions import TypeAliasType, TypedDict

from enginesmith.core.findings import FindingReply, Verification
from enginesmith.core.pipelines import Pipeline
from enginesmith.core.profiles import Profile
from enginesmith.core.signature import ImageInput, Signature
from enginesmith.core.targets import Device, Target
from enginesmith.core.tensors import TensorSpec
from enginesmith.tasks.family import describe_tasks, shown_types

T = TypeVar("T")

if TYPE_CHECKING:
    from enginesmith.builder.job import BuildResult
    from enginesmith.catalog.records import BuildRecord

    # A value that is a T in the service, and plain JSON once the client has it.
    Encoded = TypeAliasType("Encoded", Any, type_params=(T,))

    class TaskFields(TypedDict):
        detector: Any
        text: Any

else:
    Encoded = Annotated[T, "encoded"]
    TaskFields = TypedDict("TaskFields", shown_types())


def about(description: str) -> Any:
    return Field(description=description)


class InputAxis(TypedDict):
    input: str
    axis: int


class AxisRule(TypedDict):
    """What the model asks of a free axis, beyond the range in a profile."""

    axis: int
    multiple_of: int
    sum_of: Annotated[
        list[InputAxis], about("If any, its size is (`times` * their sum + `offset`) // `divisor`.")
    ]
    product_of: Annotated[list[InputAxis], about("As `sum_of`, with their product.")]
    times: int
    offset: int
    divisor: int
    broadcasts: Annotated[bool, about("It may be 1, whatever the other axes of its name are.")]


class Tensor(TypedDict):
    name: str
    datatype: str
    shape: Annotated[list[int], about("-1 is a free dimension.")]
    dim_names: list[str | None]
    batch_axis: Annotated[int | None, about("Null if requests are not stacked in this tensor.")]


class Input(Tensor):
    optional: Annotated[bool, about("It has a stored default, so a request may leave it out.")]
    axis_rules: list[AxisRule]


class RangeReply(TypedDict):
    min: list[int]
    opt: list[int]
    max: list[int]
    values: NotRequired[bool]


Profiles = dict[str, dict[str, RangeReply]]


class BuildReport(TaskFields):
    device: Annotated[Device | None, about("What the engine is for, once the build has ended.")]
    runtime: Encoded[Target] | None
    inputs: list[Input]
    outputs: list[Tensor]
    images: Annotated[dict[str, Encoded[ImageInput]], about("The inputs that take pictures.")]
    labels: Annotated[dict[str, int], about("The outputs that have labels, and how many.")]
    pipeline: Annotated[Encoded[Pipeline] | None, about("Null for an ONNX model.")]
    profiles: Profiles
    batching: Annotated[bool, about("Whether requests may share a run.")]
    findings: list[Encoded[FindingReply]]
    verification: Encoded[Verification] | None
    error: str | None


def report_on(build: "BuildRecord | BuildResult") -> BuildReport:
    signature = build.signature or Signature([], [], [])
    return {
        "device": build.target.device_kind if build.target else None,
        "runtime": build.target,
        "inputs": [_describe_input(spec, signature) for spec in signature.inputs],
        "outputs": [_describe_tensor(spec, signature) for spec in signature.outputs],
        "images": signature.images,
        **cast(TaskFields, describe_tasks(signature)),
        "labels": {name: len(names) for name, names in signature.labels.items()},
        "pipeline": signature.pipeline,
        "profiles": describe_profiles(signature.stated_profiles()),
        "batching": signature.shares_runs,
        "findings": [FindingReply.of(finding) for finding in build.findings],
        "verification": build.verification,
        "error": build.error,
    }


def describe_profiles(profiles: Sequence[Profile]) -> Profiles:
    described: Profiles = {}
    for profile in profiles:
        ranges = described[profile.name] = {}
        for name, one in profile.inputs.items():
            ranges[name] = {"min": list(one.min), "opt": list(one.opt), "max": list(one.max)}
            if one.values:
                ranges[name]["values"] = True
    return described


def _describe_tensor(spec: TensorSpec, signature: Signature) -> Tensor:
    return Tensor(
        name=spec.name,
        datatype=spec.datatype,
        shape=list(spec.shape),
        dim_names=list(spec.dim_names) or [None for _ in spec.shape],
        batch_axis=spec.batch_axis if signature.batchable else None,
    )


def _describe_input(spec: TensorSpec, signature: Signature) -> Input:
    rules = [
        AxisRule(
            axis=rule.axis,
            multiple_of=rule.multiple_of,
            sum_of=[InputAxis(input=name, axis=axis) for name, axis in rule.sum_of],
            product_of=[InputAxis(input=name, axis=axis) for name, axis in rule.product_of],
            times=rule.times,
            offset=rule.offset,
            divisor=rule.divisor,
            broadcasts=rule.broadcasts,
        )
        for rule in signature.axis_rules
        if rule.input == spec.name
    ]
    return {**_describe_tensor(spec, signature), "optional": spec.optional, "axis_rules": rules}
