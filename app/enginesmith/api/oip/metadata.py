"""A model's metadata, configuration and readiness."""

from dataclasses import replace
from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel, Field

from enginesmith.api.oip.request import input_shape
from enginesmith.api.oip.versions import Version
from enginesmith.api.services import Provided, Services
from enginesmith.backends.ladder import batch_span
from enginesmith.core.errors import Unavailable
from enginesmith.core.signature import Signature
from enginesmith.core.targets import Backend
from enginesmith.core.tensors import TensorSpec

model_router = APIRouter()

Format = Literal["FORMAT_NONE", "FORMAT_NHWC", "FORMAT_NCHW"]

_PLATFORMS = {"tensorrt": "tensorrt_plan", "onnxruntime": "onnxruntime_onnx", "python": "python"}


class TensorMetadata(BaseModel):
    name: str
    datatype: str
    shape: list[int] = Field(description="With the batch dimension. -1 is free.")


class ModelMetadata(BaseModel):
    name: str
    versions: list[str] = Field(description="Those that have an engine.")
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class TensorConfig(BaseModel):
    name: str
    data_type: str = Field(examples=["TYPE_FP32"])
    dims: list[int] = Field(description="Without the batch dimension, if max_batch_size is set.")
    is_shape_tensor: bool


class InputConfig(TensorConfig):
    format: Format
    optional: bool = Field(description="It has a stored default, so a request may leave it out.")


class InstanceGroup(BaseModel):
    kind: Literal["KIND_GPU", "KIND_CPU"]
    count: int
    profile: list[str] = Field(description="The names that `parameters.profile` takes.")


class ModelConfig(BaseModel):
    name: str
    platform: str
    backend: Backend
    max_batch_size: int = Field(description="0 if requests cannot share a run.")
    input: list[InputConfig]
    output: list[TensorConfig]
    instance_group: list[InstanceGroup]
    # Its mere presence tells perf_analyzer that there is batching, so it is never null.
    dynamic_batching: dict[str, int] | None = None
    parameters: dict[str, dict[str, str]] | None = Field(
        default=None,
        description="`metadata.string_value` has the ONNX file's, as a Python literal.",
    )


class ModelReady(BaseModel):
    name: str
    ready: bool


@model_router.get("")
async def model_metadata(services: Provided, name: str, version: Version) -> ModelMetadata:
    backend, signature = _engine(services, name, version)
    versions = services.routes.models[name].versions
    return ModelMetadata(
        name=name,
        versions=[str(number) for number in sorted(versions) if versions[number].build],
        platform=_PLATFORMS[backend],
        inputs=[_tensor(spec) for spec in _inputs(signature)],
        outputs=[_tensor(spec) for spec in signature.outputs],
    )


@model_router.get("/config", response_model_exclude_none=True)
async def model_config(services: Provided, name: str, version: Version) -> ModelConfig:
    """Returns a config in the form of Triton's ModelConfig, derived from the build."""
    backend, signature = _engine(services, name, version)
    spans = [span for profile in signature.profiles if (span := batch_span(signature, profile))]
    batches = signature.batches_first_axis
    group = InstanceGroup(
        kind="KIND_GPU" if services.routes.route(name, version)[1].device == "gpu" else "KIND_CPU",
        count=1,
        profile=[profile.name for profile in signature.stated_profiles()],
    )
    return ModelConfig(
        name=name,
        platform=_PLATFORMS[backend],
        backend=backend,
        max_batch_size=max(high for _, high in spans) if batches else 0,
        input=[
            InputConfig(
                **dict(_configured(spec, batches)),
                format=_format(spec, signature),
                optional=spec.optional,
            )
            for spec in _inputs(signature)
        ],
        output=[_configured(spec, batches) for spec in signature.outputs],
        instance_group=[group],
        dynamic_batching={"max_queue_delay_microseconds": 0} if batches else None,
        parameters={"metadata": {"string_value": signature.metadata}}
        if signature.metadata
        else None,
    )


@model_router.get("/ready")
async def model_ready(services: Provided, name: str, version: Version) -> ModelReady:
    """Answers 200 only while the engine is loaded.

    Asking starts a load, unless it was unloaded by hand.
    """
    number, route = services.routes.route(name, version)
    if route.state != "ready":
        if route.state == "unloaded" and route.build:
            services.supervisor.suggest_load(route.build)
        reason = route.reason or "A request waits for it to load."
        message = f"Version {number} of '{name}' is {route.state}. {reason}"
        raise Unavailable(message, "not_ready", name=name, ready=False)
    return ModelReady(name=name, ready=True)


def _engine(services: Services, name: str, version: int | None) -> tuple[Backend, Signature]:
    _, route = services.routes.route(name, version)
    assert route.backend is not None
    assert route.signature is not None
    return route.backend, route.signature


def _inputs(signature: Signature) -> list[TensorSpec]:
    return [replace(spec, shape=input_shape(spec, signature)) for spec in signature.inputs]


def _format(spec: TensorSpec, signature: Signature) -> Format:
    """Clients that size pictures themselves need one, and an ONNX file states none."""
    if spec.name in signature.images:
        return "FORMAT_NHWC"
    dims = spec.shape[1:] if signature.batches_first_axis else spec.shape
    if len(dims) != 3 or (dims[0] in (1, 3)) == (dims[2] in (1, 3)):
        return "FORMAT_NONE"
    return "FORMAT_NCHW" if dims[0] in (1, 3) else "FORMAT_NHWC"


def _tensor(spec: TensorSpec) -> TensorMetadata:
    return TensorMetadata(name=spec.name, datatype=spec.datatype, shape=list(spec.shape))


def _configured(spec: TensorSpec, batches: bool) -> TensorConfig:
    return TensorConfig(
        name=spec.name,
        data_type="TYPE_STRING" if spec.datatype == "BYTES" else f"TYPE_{spec.datatype}",
        dims=list(spec.shape[1:] if batches else spec.shape),
        is_shape_tensor=spec.is_shape_tensor,
    )
