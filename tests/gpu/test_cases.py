"""Each troublesome model ends as it must on the GPU, and gives ONNX Runtime's answers there."""

import json

import numpy as np
import onnx
import pytest

from enginesmith.core.tensors import DTYPES
from tests.support import cases
from tests.support.reference import relative_error

pytestmark = pytest.mark.gpu

# Its profile is too large to run.
NAMES = [name for name in cases.ALL if name != "profile_volume_too_big"]
# Standard TensorRT may build these.
ONLY_RTX_REFUSES = {"nonzero", "nms", "efficient_nms_plugin"}
# TensorRT multiplies fp32 matrices in TF32, which keeps 10 bits.
TF32_TOLERANCE = 0.005
QUANTIZED_TOLERANCE = 0.03


def outputs_of(gpu, model, feed):
    if not any(array.dtype == "bfloat16" for array in feed.values()):
        return gpu.infer_arrays(model, feed)[0]
    # An .npy file has no bf16.
    lists = {n: (x.astype(float) if x.dtype == "bfloat16" else x).tolist() for n, x in feed.items()}
    found = gpu.infer(model, lists).json()["outputs"]
    return {n: np.array(y["data"], np.float32).reshape(y["shape"]) for n, y in found.items()}


@pytest.mark.parametrize("name", NAMES)
def test_case(gpu, name):
    case = cases.ALL[name]
    profiles = case.get("profile") and json.dumps({"p": case["profile"]})
    options = case.get("options", {})
    response = gpu.upload(cases.path_of(case), profiles=profiles, **options)
    if cases.is_refused(case):
        if name in ONLY_RTX_REFUSES and response.status_code == 201:
            assert not response.json()["build"]["runtime"]["version"].startswith("1.")
            return
        assert response.is_client_error
        assert cases.unmentioned(case, response.text) == []
        return
    build = response.json()["build"]
    if name == "gridsample_5d" and build["runtime"]["version"].startswith("1.4."):
        pytest.skip("TensorRT-RTX 1.4 cannot parse it")
    assert response.status_code == 201, response.json()["error"]
    assert (build["backend"], build["verification"]["passed"]) == ("tensorrt", True)

    feed = cases.inputs_of(case, {one["name"]: DTYPES[one["datatype"]] for one in build["inputs"]})
    original = onnx.load(cases.path_of(case))
    original.ir_version = min(original.ir_version, 10)
    outputs = outputs_of(gpu, build["model"], feed)
    is_quantized = any("Quantize" in node.op_type for node in original.graph.node)
    least = QUANTIZED_TOLERANCE if is_quantized else TF32_TOLERANCE
    assert relative_error(outputs, cases.answers(original, feed)) < max(
        cases.tolerance_of(case), least
    )
