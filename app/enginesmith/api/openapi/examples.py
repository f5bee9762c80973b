"""Example replies, by schema. They follow examples/classifier.onnx."""

from enginesmith.api.openapi.parts import Json

_BUILD_ID = "5d1c0b7e9a2f4c38b6e1f0a47c93d285"
_RUN = {
    "build": _BUILD_ID,
    "backend": "tensorrt",
    "device": "gpu",
    "profile": "default",
    "batch_size": 1,
}
_SCORES = {"datatype": "FP32", "shape": [1, 3]}
_INPUT = {"name": "features", "datatype": "FP32", "shape": [-1, 4]}
_OUTPUT = {"name": "probabilities", "datatype": "FP32", "shape": [-1, 3]}
_BATCHED = {"dim_names": ["batch", None], "batch_axis": 0}
_QUEUED = {
    "id": _BUILD_ID,
    "model": "classifier",
    "version": 1,
    "state": "queued",
    "waiting_for": None,
    "backend": "tensorrt",
    "device": "gpu",
    "runtime": None,
    "options": {"backend": "tensorrt", "precision": "model", "dims": {"batch": [1, 8, 32]}},
    "precision": "model",
    "staged": False,
    "rolled_back": False,
    "progress": {"phase": "queued", "fraction": 0.0},
    "inputs": [],
    "outputs": [],
    "images": {},
    "detector": None,
    "text": None,
    "labels": {},
    "profiles": {},
    "batching": False,
    "findings": [],
    "verification": None,
    "speed": None,
    "precisions": None,
    "engine": None,
    "reproducer": None,
    "error": None,
    "created_at": "2026-01-05T09:00:00Z",
    "started_at": None,
    "finished_at": None,
}
_BUILT = _QUEUED | {
    "state": "succeeded",
    "runtime": {
        "name": "tensorrt-rtx",
        "version": "1.7.1",
        "device": "8.9",
        "gpu_model": "NVIDIA L4",
    },
    "progress": {"phase": "done", "fraction": 1.0},
    "inputs": [_INPUT | _BATCHED | {"optional": False, "axis_rules": []}],
    "outputs": [_OUTPUT | _BATCHED],
    "profiles": {"default": {"features": {"min": [1, 4], "opt": [8, 4], "max": [32, 4]}}},
    "batching": True,
    "verification": {"passed": True, "max_abs_error": 1e-7},
    "engine": {"sha256": "9f" * 32, "bytes": 20480},
    "started_at": "2026-01-05T09:00:01Z",
    "finished_at": "2026-01-05T09:00:06Z",
}

FINISHED = {"name": "classifier", "version": 1, "staged": False, "changed": True, "build": _BUILT}
REPLIES: Json = {
    "Accepted": {
        "name": "classifier",
        "version": 1,
        "staged": False,
        "changed": True,
        "build": _QUEUED,
    },
    "Build": _BUILT,
    "Serving": {"state": "ready", "build": _BUILD_ID, "reason": None},
    "InferReply": {
        "model": "classifier",
        "version": 1,
        **_RUN,
        "outputs": {"probabilities": _SCORES | {"data": [[0.8, 0.2, 0.0]]}},
        "timing": {"queue_ms": 0.1, "compute_ms": 0.2},
    },
    "OipReply": {
        "model_name": "classifier",
        "model_version": "1",
        "parameters": _RUN,
        "outputs": [{"name": "probabilities", **_SCORES, "data": [0.8, 0.2, 0.0]}],
    },
    "ModelMetadata": {
        "name": "classifier",
        "versions": ["1"],
        "platform": "tensorrt_plan",
        "inputs": [_INPUT],
        "outputs": [_OUTPUT],
    },
    "IndexEntry": {"name": "classifier", "version": "1", "state": "READY", "reason": ""},
}


def path_example(name: str, schema: Json) -> object:
    version = 1 if schema.get("type") == "integer" else "1"
    return {"name": "classifier", "version": version, "build_id": _BUILD_ID}.get(name)
