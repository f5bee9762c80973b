"""A refusal offers a fix, and the model builds once that fix is followed."""

import json

import numpy as np
import onnx
import pytest

from enginesmith.core.findings import FindingReply
from tests.support import cases
from tests.support.builds import (
    CASES,
    build,
    built,
    finding,
    needs_rtx,
    pasted_profiles,
    save_graph,
)

pytestmark = needs_rtx

PICTURE = "(float[1,1,6,6] x) => (float[1,1,h,w] y)"
PAIR = "(float[4] x, float[4] z) => (float[4] y)"
POOL = "y = MaxPool<kernel_shape = [2, 2], dilations = [%d, %d]>(x)"
DECONVOLUTION = "y = ConvTranspose<strides = [2, 2], dilations = [%d, %d]>(x, %s)"
RESIZE = 'y = Resize<coordinate_transformation_mode = "%s">(x, , scales)'
ROI = "y = RoiAlign<sampling_ratio = %d>(x, box, first)"
LOOP = """y = Loop(%s, yes) <body = b (int64 i, bool go) => (bool on, float[4] r)
    { r = Sin(x) m = ReduceSum<keepdims = 0>(r) on = %s }>"""
WEIGHTS = {
    "far": np.array(9, np.float32),
    "three": np.array(3),
    "square": np.array([2, 2]),
    "first": np.array([0]),
    "yes": np.array(True),
    "scales": np.float32([1, 1, 2, 2]),
    "values": np.float32([0, 1]),
    "box": np.float32([[0, 0, 4, 4]]),
    "small": np.ones((1, 1, 2, 2), np.float32),
    "spread": np.float32([[[[1, 0, 1], [0, 0, 0], [1, 0, 1]]]]),
}
# Inputs and outputs; a body that is refused; its code; words of the fix; the body that follows it.
FIXES = {
    "dilated_pool": (PICTURE, POOL % (2, 2), "unsupported_attribute", "dilation=1", POOL % (1, 1)),
    "deconvolution": (
        PICTURE, DECONVOLUTION % (2, 2, "small"),
        "unsupported_attribute", "zeros between", DECONVOLUTION % (1, 1, "spread"),
    ),
    "resize_mode": (
        PICTURE, RESIZE % "half_pixel_symmetric",
        "unsupported_attribute", "Use half_pixel", RESIZE % "half_pixel",
    ),
    "resize_policy": (
        PICTURE,
        'y = Resize<axes = [2, 3], keep_aspect_ratio_policy = "not_larger">(x, , , square)',
        "unsupported_attribute", "one for each axis", "y = Resize(x, , scales)",
    ),
    "adaptive_roi": (PICTURE, ROI % 0, "unsupported_operator", "sampling_ratio=2", ROI % 2),
    "pool_indices": (
        "(float[1,1,6,6] x) => (int64[1,1,5,5] y)",
        "v, y = MaxPool<kernel_shape = [2, 2], storage_order = 1>(x)",
        "unsupported_attribute", "storage_order=0", "v, y = MaxPool<kernel_shape = [2, 2]>(x)",
    ),
    "float_remainder": (
        PAIR, "y = Mod(x, z)",
        "unsupported_attribute", "x - floor(x / y) * y",
        "d = Div(x, z) f = Floor(d) m = Mul(f, z) y = Sub(x, m)",
    ),
    "gemm_of_a_stack": (
        "(float[2,3,4] x, float[4,4] z) => (float[2,3,4] y)", "y = Gemm(x, z)",
        "unsupported_attribute", "MatMul", "y = MatMul(x, z)",
    ),
    "one_hot_depth": (
        "(int64[4] x, float depth) => (float[4,k] y)", "y = OneHot(x, depth, values)",
        "needs_constant", "plain Python number", "y = OneHot(x, three, values)",
    ),
    "two_flags": (
        "(bool[4] x, bool[4] z) => (int32[4] y)",
        "a = Cast<to = 6>(x) b = Cast<to = 6>(z) y = BitwiseAnd(a, b)",
        "unsupported_operator", "bool tensors", "a = And(x, z) y = Cast<to = 6>(a)",
    ),
    "early_exit": (
        "(float[4] x) => (float[k,4] y)", LOOP % ('""', "Greater(m, far)"),
        "needs_constant", "fixed number of times", LOOP % ("three", "Identity(go)"),
    ),
    "nine_axes": (
        "(float[4] x) => (float[4] y) <int64[9] nine = {1, 1, 1, 1, 1, 1, 1, 2, 2}>",
        "s = Shape(x) r = Reshape(x, nine) p = Softmax(r) y = Reshape(p, s)",
        "operator_limit", "axes of size 1",
        "s = Shape(x) r = Reshape(x, square) p = Softmax(r) y = Reshape(p, s)",
    ),
}  # fmt: skip


def first_error(result):
    assert result.error
    return FindingReply.of(result.findings[0])


@pytest.mark.parametrize("name", FIXES)
def test_a_step_rewritten_as_the_fix_says(tmp_path, name):
    edges, refused, code, words, followed = FIXES[name]

    def model(body):
        used = {key: array for key, array in WEIGHTS.items() if key in body}
        return save_graph(tmp_path, f"{edges} {{ {body} }}", 19, **used)

    found = first_error(build(tmp_path, model(refused), "tensorrt"))
    assert (found.code, bool(found.node)) == (code, True)
    assert words in found.fix
    built(tmp_path, model(followed), "tensorrt")


def test_a_repair_that_cannot_be_proved_says_what_stops_it(tmp_path):
    """PyTorch exports x >> 3 & 7 on uint8 with such a clash of int8 and uint8."""

    def model(to):
        text = f"""(uint8[4] x) => (bool[4] low, uint8[4] y) <uint8 k = {{7}}> {{
            [less] low = Less(x, k) c = Cast<to = {to}>(x) [mask] y = BitwiseAnd(c, k) }}"""
        return save_graph(tmp_path, text, 18)

    refused = build(tmp_path, model(onnx.TensorProto.INT8), "tensorrt")
    assert "Cast to float32 or int32" in first_error(refused).fix
    assert "node (mask)" in finding(refused, "repair_unproven").message
    built(tmp_path, model(onnx.TensorProto.UINT8), "tensorrt")


@pytest.mark.parametrize("step", ["Det(r)", "NonZero(r)"])
def test_the_cut_works_when_pasted(tmp_path, monkeypatch, step):
    text = f"""(float[n,2,2] x) => (float[n,2,2] kept, float y) {{
        kept = Sin(x) r = Relu(x) e = Exp(x) d = {step} f = Cast<to = 1>(d)
        a = ReduceSum<keepdims = 0>(f) b = ReduceSum<keepdims = 0>(e) y = Add(a, b) }}"""
    fix = first_error(build(tmp_path, save_graph(tmp_path, text), "tensorrt")).fix
    monkeypatch.chdir(tmp_path)
    exec(fix.rpartition(": ")[2], {"onnx": onnx})
    outputs = built(tmp_path, tmp_path / "cut.onnx", "tensorrt").signature.outputs
    assert [spec.name for spec in outputs] == ["r", "b", "kept"]


@pytest.mark.parametrize("name", ["nonzero", "nms", "merged_decoder_profile"])
def test_the_fallback_serves_what_it_is_offered_for(tmp_path, name):
    case = cases.ALL[name]
    profiles = {"default": case["profile"]} if "profile" in case else {}
    path = cases.path_of(case)
    assert "fallback=true" in first_error(build(tmp_path, path, "tensorrt", profiles=profiles)).fix
    result = built(tmp_path, path, "tensorrt", profiles=profiles, fallback=True)
    assert (result.target.backend, result.verification.passed) == ("onnxruntime", True)


@pytest.mark.parametrize("name", ["shape_tensor_input", "dynamic_channels", "profile_not_multiple"])
def test_an_offered_profile_works_when_pasted(tmp_path, name):
    case = cases.ALL[name]
    profiles = {"default": case["profile"]} if "profile" in case else {}
    fix = first_error(build(tmp_path, cases.path_of(case), "tensorrt", profiles=profiles)).fix
    built(tmp_path, cases.path_of(case), "tensorrt", profiles=json.loads(pasted_profiles(fix)))


@pytest.mark.parametrize("branch", ["then_branch", "else_branch"])
def test_each_half_of_a_merged_decoder_builds(tmp_path, branch):
    model = onnx.load(CASES / "merged_decoder_profile.onnx")
    graph, profile = model.graph, dict(cases.ALL["merged_decoder_profile"]["profile"])
    half = onnx.helper.get_node_attr_value(graph.node.pop(), branch)
    graph.node.extend(half.node)
    for inner, outer in zip(half.output, graph.output, strict=True):
        graph.node.append(onnx.helper.make_node("Identity", [inner.name], [outer.name]))
    del graph.input[2 if branch == "then_branch" else 1 :]
    onnx.save(model, tmp_path / "half.onnx")
    profile = {value.name: profile[value.name] for value in graph.input}
    built(tmp_path, tmp_path / "half.onnx", "tensorrt", profiles={"default": profile})


def test_a_squeeze_builds_once_the_profile_starts_at_two(tmp_path):
    case = cases.ALL["squeeze_no_axes"]
    refused = build(tmp_path, cases.path_of(case), "tensorrt", profiles={"p": case["profile"]})
    assert "min for that axis to 2" in first_error(refused).fix
    wider = {"x": {"min": [2, 1, 8], "opt": [2, 1, 8], "max": [4, 1, 8]}}
    built(tmp_path, cases.path_of(case), "tensorrt", profiles={"p": wider})
