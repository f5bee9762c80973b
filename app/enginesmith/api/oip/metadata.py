"""Server and model metadata, and model configuration."""

from typing import Any

from fastapi import APIRouter

from enginesmith import __version__
from enginesmith.api.oip.versions import parse_version
from enginesmith.api.services import Provided, Services
from enginesmith.serving.ladder import batch_span
from enginesmith.signature import Signature
from enginesmith.tensors import TensorSpec

router = APIRouter(prefix="/v2", tags=["Open Inference Protocol"])

_PLATFORMS = {"tensorrt": "tensorrt_plan", "onnxruntime": "onnxruntime_onnx"}


@router.get("")
async def server_metadata() -> dict[str, Any]:
    extensions = ["binary_tensor_data", "model_configuration", "parameters", "schedule_policy"]
    return {"name": "enginesmith", "version": __version__, "extensions": extensions}


@router.get("/models/{name}")
@router.get("/models/{name}/versions/{version}")
async def model_metadata(
    services: Provided, name: str, version: str | None = None
) -> dict[str, Any]:
    backend, signature = _engine(services, name, version)
    versions = services.link.models[name].versions
    return {
        "name": name,
        "versions": [str(number) for number in sorted(versions) if versions[number].build],
        "platform": _PLATFORMS[backend],
        "inputs": [_tensor(spec) for spec in signature.inputs],
        "outputs": [_tensor(spec) for spec in signature.outputs],
    }


@router.get("/models/{name}/config")
@router.get("/models/{name}/versions/{version}/config")
async def model_config(services: Provided, name: str, version: str | None = None) -> dict[str, Any]:
    backend, signature = _engine(services, name, version)
    spans = [span for profile in signature.profiles if (span := batch_span(profile))]
    batches = signature.batchable
    config = {
        "name": name,
        "platform": _PLATFORMS[backend],
        "backend": backend,
        "max_batch_size": max(high for _, high in spans) if batches else 0,
        "input": [_configured(spec, batches) for spec in signature.inputs],
        "output": [_configured(spec, batches) for spec in signature.outputs],
    }
    return config | ({"dynamic_batching": {}} if batches else {})


def _engine(services: Services, name: str, version: str | None) -> tuple[str, Signature]:
    _, route = services.link.route(name, parse_version(name, version))
    assert route.backend is not None
    assert route.signature is not None
    return route.backend, route.signature


def _tensor(spec: TensorSpec) -> dict[str, Any]:
    return {"name": spec.name, "datatype": spec.datatype, "shape": spec.shape}


def _configured(spec: TensorSpec, batches: bool) -> dict[str, Any]:
    return {
        "name": spec.name,
        "data_type": f"TYPE_{spec.datatype}",
        "dims": spec.shape[1:] if batches else spec.shape,
        "is_shape_tensor": spec.is_shape_tensor,
    }
