"""Operators that TensorRT lacks in bf16."""

import onnx
import pytest

from tests.support.builds import build, built, finding, needs_rtx, normal, save_graph


@needs_rtx
@pytest.mark.parametrize(
    ("op", "step"),
    [
        ("LpPool", "b = LpPool<kernel_shape = [2, 2]>(a)"),
        ("ConvTranspose", "b = ConvTranspose<strides = [2, 2]>(a, w)"),
    ],
)
def test_only_the_lacking_operator_runs_in_fp32(tmp_path, op, step):
    text = f"""(bfloat16[n,8,4,4] x) => (bfloat16[n,8,h,v] b, bfloat16[n,8,h,v] y) {{
        a = Conv(x, w) {step} y = Tanh(b) }}"""
    path = save_graph(tmp_path, text, 22, w=(normal(8, 8, 2, 2) / 6).astype("bfloat16"))
    result = built(tmp_path, path, "tensorrt", dims="n=1:2:4")
    assert finding(result, "bf16_widened").op == op
    nodes = onnx.load(result.onnx, format="protobuf").graph.node
    assert [node.op_type for node in nodes] == ["Conv", "Cast", op, "Cast", "Tanh"]


@needs_rtx
def test_an_operator_that_no_type_helps_is_left_as_it_is(tmp_path):
    path = save_graph(tmp_path, "(bfloat16[2,3,3] x) => (bfloat16[2] y) { y = Det(x) }", 22)
    result = build(tmp_path, path, "tensorrt")
    assert [one.code for one in result.findings] == ["unsupported_operator", "reference_in_float32"]


@needs_rtx
@pytest.mark.parametrize("first", ["a = Tanh(x)", "a = Transpose<perm = [1, 0, 2]>(x)"])
def test_a_gru_with_a_fixed_number_of_steps_runs_in_fp32(tmp_path, first):
    text = f"""(bfloat16[5,5,8] x) => (bfloat16[5,1,5,16] y) {{
        {first} b = GRU<hidden_size = 16>(a, w, r) y = Relu(b) }}"""
    weights = {"w": normal(1, 48, 8), "r": normal(1, 48, 16)}
    weights = {name: (array / 4).astype("bfloat16") for name, array in weights.items()}
    result = built(tmp_path, save_graph(tmp_path, text, 22, **weights), "tensorrt")
    assert finding(result, "bf16_widened").op == finding(result, "recurrence_parted").op == "GRU"


@needs_rtx
def test_a_layer_in_fp32_may_follow_a_cast_from_fp16(tmp_path):
    text = """(float16[n,5,8] x) => (float[5,1,n,16] y) {
        a = Cast<to = 1>(x) b = Transpose<perm = [1, 0, 2]>(a)
        y = LSTM<hidden_size = 16>(b, w, r) }"""
    path = save_graph(tmp_path, text, w=normal(1, 64, 8) / 4, r=normal(1, 64, 16) / 4)
    assert finding(built(tmp_path, path, "tensorrt"), "recurrence_parted").op == "LSTM"
