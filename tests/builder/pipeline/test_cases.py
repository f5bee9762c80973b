"""Every file of tests/cases ends as cases.json says."""

import json
from dataclasses import asdict

import numpy as np
import onnx
import pytest

from tests.support.pipeline import CASES, build, needs_rtx, open_engine

ALL = {case["name"]: case for case in json.loads((CASES / "cases.json").read_text())}
# Refused for a limit of TensorRT's, or for a profile that only it needs.
ONLY_TENSORRT_REFUSES = {"nonzero", "nms", "squeeze_no_axes", "shape_tensor_input"}


def build_case(folder, case, backend):
    profiles = {"default": case["profile"]} if "profile" in case else {}
    return build(folder, CASES / f"{case['name']}.onnx", backend, profiles=profiles)


def assert_explained(result, case):
    errors = [one for one in result.findings if one.severity == "error"]
    assert errors
    assert all(one.fix and one.code not in ("internal_error", "build_failed") for one in errors)
    text = f"{result.error} {[asdict(one) for one in result.findings]}".lower()
    assert [word for word in case["mentions"] if word.lower() not in text] == []
    assert ".cpp" not in text
    assert "/_src/" not in text


@needs_rtx
@pytest.mark.parametrize("name", ALL)
def test_on_tensorrt(name, tmp_path):
    case = ALL[name]
    before = (CASES / f"{name}.onnx").read_bytes()
    result = build_case(tmp_path, case, "tensorrt")
    assert (CASES / f"{name}.onnx").read_bytes() == before
    if name == "gridsample_5d" and result.target.version.startswith("1.4."):
        pytest.skip("TensorRT-RTX 1.4 cannot parse it")
    if case["expect"] == "refused" or (case["expect"] == "either" and result.error):
        assert_explained(result, case)
        return
    assert result.error is None
    if case["expect"] != "either":
        assert any(one.repaired for one in result.findings) == (case["expect"] == "repaired")
    assert result.engine.stat().st_size > 0
    assert result.verification.passed is None
    assert result.reference.is_file()
    assert [spec.name for spec in result.signature.inputs] == list(case["shapes"])
    graph = onnx.load(result.onnx, format="protobuf").graph
    assert [value.name for value in graph.output] == [s.name for s in result.signature.outputs]
    assert [value.name for value in graph.input][: len(case["shapes"])] == list(case["shapes"])
    assert result.signature.profiles[0].holds(case["shapes"] | case.get("values", {}))


@pytest.mark.parametrize("name", ALL)
def test_on_onnxruntime(name, tmp_path):
    case = ALL[name]
    result = build_case(tmp_path, case, "onnxruntime")
    if case["expect"] in ("builds", "repaired") or name in ONLY_TENSORRT_REFUSES:
        assert result.error is None
    elif case["expect"] == "refused":
        assert result.error
    if result.error:
        assert "internal_error" not in [one.code for one in result.findings]
        return
    assert result.verification.passed
    inputs = {s.name: np.ones(case["shapes"][s.name], s.dtype) for s in result.signature.inputs}
    inputs |= {key: np.array(values) for key, values in case.get("values", {}).items()}
    outputs = open_engine(result, tmp_path).run(inputs, 0)
    for spec in result.signature.outputs:
        array = outputs[spec.name]
        assert array.dtype == spec.dtype
        assert all(want in (-1, have) for want, have in zip(spec.shape, array.shape, strict=True))
