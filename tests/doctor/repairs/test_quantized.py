"""Graphs as ONNX Runtime's quantizer writes them."""

import numpy as np
import onnx_ir as ir
import pytest
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

from enginesmith.doctor.repairs.quantized.convolutions import dequantize
from tests.doctor.repairs.graphs import (
    LEVELS,
    ops,
    optimized,
    random_inputs,
    repair,
    repaired_by,
    write,
)
from tests.support.reference import Reference, relative_error

NET = """(float[n,3,8,8] x) => (float[n,4] y) {
    a = Conv<pads = [1, 1, 1, 1]>(x, w1, b1) b = Relu(a) c = MaxPool<kernel_shape = [2, 2]>(b)
    d = Conv(c, w2) e = Add(d, c) f = Sigmoid(e) g = Concat<axis = 1>(e, f)
    h = GlobalAveragePool(g) i = Flatten(h) j = Gemm<transB = 1>(i, w3, b3) y = MatMul(j, w4) }"""
WEIGHTS = {"w1": (8, 3, 3, 3), "b1": (8,), "w2": (8, 8, 1, 1), "w3": (6, 16), "b3": (6,)}
SYMMETRIC = {"ActivationSymmetric": True}


class Reader(quantization.CalibrationDataReader):
    def __init__(self, path):
        self.batches = (random_inputs(path, seed) for seed in range(4))

    def get_next(self):
        return next(self.batches, None)


@pytest.fixture
def net(tmp_path):
    return write(tmp_path, NET, w4=(6, 4), **WEIGHTS)


def quantized(net, **options):
    path = net.with_name("quantized.onnx")
    quantization.quantize_static(net, path, Reader(net), **options)
    return path


@pytest.mark.parametrize("per_channel", [False, True])
def test_symmetric_pairs_stay_quantized(net, per_channel):
    path = quantized(net, per_channel=per_channel, extra_options=SYMMETRIC)
    result = repair(path)
    assert result.failure is None
    assert [finding.code for finding in result.findings] == ["bias_dequantized"]
    assert ops(result.model).count("QuantizeLinear") == ops(path).count("QuantizeLinear")


def test_convolutions_leave_int8_where_tensorrt_has_none(net):
    path = quantized(net, extra_options=SYMMETRIC | {"QuantizeBias": False})
    model, rewritten = ir.load(path), path.with_name("rewritten.onnx")
    assert dequantize(model, {"MatMul"}) == []
    assert len(dequantize(model, {"Conv"})) == 2
    ir.save(model, rewritten)
    assert "QuantizeLinear" not in ops(rewritten)
    feed = random_inputs(path, 9)
    assert relative_error(Reference(rewritten)(feed), Reference(path)(feed)) < 0.05


def test_uint8_around_128_stays_quantized(tmp_path):
    text = """(float[n,4,4] x) => (float[n,4] y) <float s = {0.02}, uint8 z = {128}> {
        q = QuantizeLinear(x, s, z) f = Flatten(q) d = DequantizeLinear(f, s, z)
        v = DequantizeLinear(w, s, z) y = MatMul(d, v) }"""
    path = write(tmp_path, text, w=np.arange(0, 256, 4, dtype=np.uint8).reshape(16, 4))
    assert repaired_by(path) == ["quantization_recentred"]


@pytest.mark.parametrize("per_channel", [False, True])
def test_symmetric_operators_stay_quantized(net, per_channel):
    options = {"per_channel": per_channel, "extra_options": SYMMETRIC}
    path = quantized(net, quant_format=QuantFormat.QOperator, **options)
    assert {"QLinearConv", "QLinearAdd", "QGemm", "QLinearMatMul"} <= set(ops(path))
    assert repaired_by(path, tolerance=0.05) == ["quantized_ops_split"]


@pytest.mark.parametrize("form", [QuantFormat.QDQ, QuantFormat.QOperator])
@pytest.mark.parametrize("activations", [QuantType.QInt8, QuantType.QUInt8])
def test_asymmetric_forms_give_up_int8_and_say_so(net, form, activations):
    # Full-range weights saturate ONNX Runtime's kernels on CPUs without VNNI.
    options = {"activation_type": activations, "per_channel": True, "reduce_range": True}
    result = repair(quantized(net, quant_format=form, **options))
    assert result.failure is None
    assert result.findings[-1].severity == "warning"
    assert "give up the speed of int8" in result.findings[-1].message


def test_sixteen_bit_activations(net):
    path = quantized(net, activation_type=QuantType.QUInt16)
    assert repaired_by(path, tolerance=1e-3)[-1] == "quantization_emulated"


@pytest.mark.parametrize("weights", [QuantType.QInt8, QuantType.QUInt8])
@pytest.mark.parametrize("fused", [False, True])
def test_dynamic_quantization(net, weights, fused):
    path = net.with_name("dynamic.onnx")
    quantization.quantize_dynamic(net, path, weight_type=weights, reduce_range=True)
    if fused:
        path = optimized(path, LEVELS.ORT_ENABLE_EXTENDED)
        assert "DynamicQuantizeMatMul" in ops(path)
    assert "quantization_emulated" in repaired_by(path)


def test_emulated_integers_stay_in_floats(net):
    path = net.with_name("dynamic.onnx")
    quantization.quantize_dynamic(net, path, reduce_range=True)
    casts = [node for node in ir.load(repair(path).model).graph if node.op_type == "Cast"]
    assert {node.attributes["to"].value for node in casts} == {ir.DataType.FLOAT}


@pytest.mark.parametrize("zero", [np.int8(0), np.uint8(128), np.uint8(7)])
def test_a_quantized_embedding(tmp_path, zero):
    text = """(int64[n,3] ids) => (float[n,3,2] y) <float s = {0.02}> {
        g = Gather(table, ids) y = DequantizeLinear(g, s, z) }"""
    path = write(tmp_path, text, table=np.arange(8, dtype=zero.dtype).reshape(4, 2), z=zero)
    assert repaired_by(path) == ["quantization_emulated"]


@pytest.mark.parametrize("opset", [10, 13])
def test_ties_round_to_even(tmp_path, opset):
    text = """(int32[n,16] x) => (float[n,16] y) <float s = {2}, uint8 z = {9}, float k = {-3}> {
        f = Cast<to = 1>(x) m = Mul(f, k)
        q = QuantizeLinear(m, s, z) y = DequantizeLinear(q, s, z) }"""
    assert repaired_by(write(tmp_path, text, opset)) == ["quantization_emulated"]


def test_only_the_asymmetric_pair_leaves_int8(tmp_path):
    text = """(float[n,4] x) => (float[n,4] y) <float s = {0.02}, int8 z = {0}, int8 off = {-7}> {
        q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) m = MatMul(d, w)
        [shifted] p = QuantizeLinear(m, s, off) y = DequantizeLinear(p, s, off) }"""
    result = repair(write(tmp_path, text, w=(4, 4)))
    assert (result.failure, result.findings[0].node) == (None, "shifted")
    assert ops(result.model).count("QuantizeLinear") == 1
