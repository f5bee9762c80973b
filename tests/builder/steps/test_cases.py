"""Every file of tests/cases ends as cases.json says, by the repair that the docs promise."""

from dataclasses import asdict

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from tests.support import cases
from tests.support.builds import build, needs_rtx, open_engine
from tests.support.cases import ALL, REFUSALS, REPAIRS

# Refused for a limit of TensorRT's, or for a profile that only it needs.
ONLY_TENSORRT_REFUSES = {
    "nonzero",
    "nms",
    "squeeze_no_axes",
    "sam_float_size",
    "shape_tensor_input",
    "merged_decoder_profile",
    "sklearn_zipmap",
}


def build_case(folder, case, backend):
    profiles = {"default": case["profile"]} if "profile" in case else {}
    options = case.get("options", {})
    return build(folder, cases.path_of(case), backend, profiles=profiles, **options)


def assert_explained(result, case):
    errors = [one for one in result.findings if one.severity == "error"]
    assert errors
    assert all(one.fix and one.code not in ("internal_error", "build_failed") for one in errors)
    text = f"{result.error} {[asdict(one) for one in result.findings]}"
    assert cases.unmentioned(case, text) == []
    assert ".cpp" not in text
    assert "/_src/" not in text
    if case["expect"] == "either":
        assert errors[0].code == REFUSALS[case["name"]]


def inputs_for(result, case):
    return cases.inputs_of(case, {spec.name: spec.dtype for spec in result.signature.inputs})


def assert_the_compiled_graph_is_right(result, case):
    original, compiled = onnx.load(cases.path_of(case)), onnx.load(result.onnx, format="protobuf")
    original.ir_version = compiled.ir_version = min(compiled.ir_version, 10)
    inputs = inputs_for(result, case)
    expected = cases.answers(original, inputs)
    for value in compiled.graph.input[: len(inputs)]:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        inputs[value.name] = inputs[value.name].astype(dtype)
    if case.get("options", {}).get("precision") == "fp16":
        # On a CPU, ONNX Runtime computes fp16 in fp32, which hides an overflow.
        outputs = ReferenceEvaluator(compiled).run(None, inputs)
    else:
        outputs = cases.answers(compiled, inputs).values()
    for found, wanted in zip(outputs, expected.values(), strict=True):
        assert found.shape == wanted.shape
        np.testing.assert_allclose(found, wanted, rtol=0, atol=cases.tolerance_of(case))


@needs_rtx
@pytest.mark.parametrize("name", ALL)
def test_on_tensorrt(name, tmp_path):
    case = ALL[name]
    before = cases.path_of(case).read_bytes()
    result = build_case(tmp_path, case, "tensorrt")
    assert cases.path_of(case).read_bytes() == before
    if cases.is_refused(case):
        assert_explained(result, case)
        return
    assert result.error is None
    repairs = [one.code for one in result.findings if one.repaired]
    assert repairs == REPAIRS.get(name, [])
    assert case["expect"] in ("either", "repaired" if repairs else "builds")
    assert result.engine.stat().st_size > 0
    assert result.verification.passed is None
    assert result.reference.is_file()
    assert [spec.name for spec in result.signature.inputs] == list(case["shapes"])
    graph = onnx.load(result.onnx, format="protobuf").graph
    assert [value.name for value in graph.output] == [s.name for s in result.signature.outputs]
    assert [value.name for value in graph.input][: len(case["shapes"])] == list(case["shapes"])
    assert_the_profile_takes_the_shapes(result, case)
    assert_the_compiled_graph_is_right(result, case)


def assert_the_profile_takes_the_shapes(result, case):
    profile = result.signature.profiles[0]
    valued = {name: case["values"][name] for name, span in profile.inputs.items() if span.values}
    assert profile.holds(case["shapes"] | valued)


@pytest.mark.parametrize("name", ALL)
def test_on_onnxruntime(name, tmp_path):
    case = ALL[name]
    result = build_case(tmp_path, case, "onnxruntime")
    assert bool(result.error) == (cases.is_refused(case) and name not in ONLY_TENSORRT_REFUSES)
    if result.error:
        assert "internal_error" not in [one.code for one in result.findings]
        return
    assert result.verification.passed
    assert_the_profile_takes_the_shapes(result, case)
    outputs = open_engine(result, tmp_path).run(inputs_for(result, case), 0)
    for spec in result.signature.outputs:
        array = outputs[spec.name]
        assert array.dtype == spec.dtype
        assert all(want in (-1, have) for want, have in zip(spec.shape, array.shape, strict=True))
