import numpy as np
import onnx
import onnxruntime as ort
import pytest

from enginesmith.doctor.precision import PrecisionError, to_int8
from tests.doctor.repairs import graphs
from tests.doctor.repairs.graphs import build, ops, random_inputs, run, write

RESIDUAL = """(float[n,3,8,8] x) => (float[n,4] y) {
    a = Conv<pads = [1, 1, 1, 1]>(x, w1, b1) b = Relu(a) c = Conv(b, w2) [join] d = Add(c, b)
    e = Relu(d) f = GlobalAveragePool(e) g = Flatten(f) h = Gemm<transB = 1>(g, w3, b3)
    t = Transpose(w4) y = MatMul(h, t) }"""
WEIGHTS = {"w1": (32, 3, 3, 3), "b1": (32,), "w2": (32, 32, 1, 1), "w3": (8, 32), "b3": (8,)}


def residual(folder, opset=18, **options):
    return write(folder, RESIDUAL, opset, w4=(4, 8), **WEIGHTS, **options)


def quantized(path, **options):
    batches = [random_inputs(path, seed) for seed in range(16)]
    return to_int8(path, batches, path.parent / "work", **options)


@pytest.mark.parametrize("half", [True, False])
@pytest.mark.parametrize("opset", [11, 17, 21])
def test_it_builds_and_stays_close(tmp_path, opset, half):
    path = residual(tmp_path, opset)
    result = quantized(path, half=half)
    onnx.checker.check_model(result.model, full_check=True)
    assert build(result.model) is None
    # Four layers with two operands each. The shortcut shares a pair with the second layer.
    assert ops(result.model).count("QuantizeLinear") == 8
    assert ("fp16" if half else "fp32") in result.findings[0].message
    assert graphs.edge_names(result.model) == graphs.edge_names(path)

    inputs = random_inputs(path, seed=99)
    [expected] = run(path, inputs)
    for [actual] in (
        run(result.model, inputs),
        ort.InferenceSession(result.model).run(None, inputs),
    ):
        assert actual.dtype == np.float32
        assert 0 < np.abs(actual - expected).max() < 0.05 * np.abs(expected).max()


def test_a_tensorrt_with_no_int8_convolutions_keeps_them_in_floats_and_says_so(tmp_path):
    result = quantized(residual(tmp_path), convolutions=False)
    assert ops(result.model).count("QuantizeLinear") == 4
    assert "2 of them" in next(f.message for f in result.findings if f.code == "int8_partial")
    only = write(
        tmp_path, "(float[n,3,8,8] x) => (float[n,4,8,8] y) { y = Conv(x, w) }", w=(4, 3, 1, 1)
    )
    with pytest.raises(PrecisionError, match="no int8 convolutions"):
        quantized(only, convolutions=False)


def test_the_shortcut_is_quantized(tmp_path):
    nodes = onnx.load(quantized(residual(tmp_path)).model).graph.node
    makers = {node.output[0]: node.op_type for node in nodes}
    join = next(node for node in nodes if node.name == "join")
    assert [makers[name] for name in join.input] == ["Conv", "DequantizeLinear"]


def test_a_layer_that_int8_would_spoil_is_spared_and_stays_so(tmp_path):
    text = """(float[n,64] x) => (float[n,64] y) {
        a = MatMul(x, w) u = Mul(a, uneven) [frail] b = MatMul(u, undo) c = MatMul(b, w)
        y = MatMul(c, w) }"""
    uneven = np.where(np.arange(64) == 0, 100, 1).astype(np.float32)
    path = write(tmp_path, text, w=(64, 64), uneven=uneven, undo=np.diag(1 / uneven))
    result = quantized(path)
    assert "'frail' (MatMul)" in result.findings[0].message
    assert ops(result.model).count("QuantizeLinear") == 6

    even = write(tmp_path, text, name="new.onnx", w=(64, 64), uneven=(64,), undo=(64, 64))
    again = quantized(even, keep=result.kept)
    assert graphs.inner_names(again.model) == graphs.inner_names(result.model)


def test_new_weights_give_the_same_names(tmp_path):
    first = quantized(residual(tmp_path, 17))
    again = quantized(residual(tmp_path, 17, name="new.onnx", seed=1), keep=first.kept)
    assert graphs.inner_names(again.model) == graphs.inner_names(first.model)


def test_a_quantized_graph_is_left_as_it_is(tmp_path):
    path = quantized(residual(tmp_path)).model
    result = quantized(path)
    assert (result.model, result.findings[0].code) == (path, "precision_unchanged")


def test_it_needs_batches(tmp_path):
    with pytest.raises(PrecisionError, match="calibrate"):
        to_int8(residual(tmp_path), [], tmp_path)


def test_it_needs_weights(tmp_path):
    with pytest.raises(PrecisionError, match="no Conv"):
        quantized(write(tmp_path, "(float[n,4] x) => (float[n,4] y) { y = Relu(x) }"))
