"""Each troublesome model that builds gives ONNX Runtime's answers on the GPU."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from enginesmith.core.tensors import DTYPES
from tests.support.reference import Reference, relative_error

pytestmark = pytest.mark.gpu

FOLDER = Path(__file__).parents[1] / "cases"
# ONNX Runtime cannot load the first three, and the last has a profile too large to run.
UNJUDGED = ("old_opset6", "no_outputs", "duplicate_input", "profile_volume_too_big")
CASES = [
    case
    for case in json.loads((FOLDER / "cases.json").read_text())
    if case["expect"] != "refused" and case["name"] not in UNJUDGED
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_case(gpu, case):
    path = FOLDER / f"{case['name']}.onnx"
    response = gpu.upload(path, profiles=case.get("profile") and json.dumps({"p": case["profile"]}))
    build = response.json()["build"]
    needs_newer = case["name"] == "gridsample_5d" and build["runtime"]["version"].startswith("1.4")
    if (case["expect"] == "either" or needs_newer) and build["state"] == "failed":
        codes = {finding["code"] for finding in build["findings"]}
        assert codes.isdisjoint({"verification_failed", "engine_cannot_run"}), build["error"]
        pytest.skip(f"refused, as this case may be: {build['error'][:100]}")
    assert response.status_code == 201, response.json()["error"]
    assert (build["backend"], build["verification"]["passed"]) == ("tensorrt", True)

    random = np.random.default_rng(0)
    feed = {
        tensor["name"]: (
            random.permutation(np.prod(shape := case["shapes"][tensor["name"]])).reshape(shape)
            / (np.prod(shape) if tensor["datatype"].startswith("FP") else 1)
        ).astype(DTYPES[tensor["datatype"]])
        for tensor in build["inputs"]
    }
    original = onnx.load(path)
    original.ir_version = min(original.ir_version, 10)
    outputs, _ = gpu.infer_arrays(build["model"], feed)
    is_quantized = any("Quantize" in node.op_type for node in original.graph.node)
    tolerance = 0.03 if is_quantized else 0.005
    assert relative_error(outputs, Reference(original)(feed)) < tolerance
