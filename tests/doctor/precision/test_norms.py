"""Each norm is converted on small inputs, and judged in true fp16 on ones that it never saw."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from tests.doctor.precision.test_fp16 import in_fp16, lowered
from tests.doctor.repairs.graphs import difference, random_inputs, run, write

ROOT = "e = Add(v, eps) r = Sqrt(e)"
NORMS = {
    "t5": f"s = Pow(p, two) v = ReduceMean(s, last) {ROOT} i = Div(one, r) o = Mul(p, i)",
    "llama": f"""f = Cast<to = 1>(p) k = Cast<to = 1>(two) s = Pow(f, k) v = ReduceMean(s, last)
        {ROOT} i = Reciprocal(r) m = Mul(f, i) o = Cast<to = 1>(m)""",
    "negative_power": """s = Mul(p, p) v = ReduceMean(s, last) e = Add(v, eps) i = Pow(e, half)
        o = Mul(i, p)""",
    "sum_over_a_size": f"""s = Mul(p, p) t = ReduceSum<keepdims = 0>(s, last) u = Unsqueeze(t, last)
        size = Shape<start = -1>(p) count = Cast<to = 1>(size) v = Div(u, count) {ROOT}
        o = Div(p, r)""",
    "layer": f"""m = ReduceMean(p, last) c = Sub(p, m) s = Pow(c, two) v = ReduceMean(s, last)
        {ROOT} o = Div(c, r)""",
    "layer_by_moments": f"""m = ReduceMean(p, last) s = Mul(p, p) q = ReduceMean(s, last)
        mm = Mul(m, m) d = Sub(q, mm) v = Relu(d) {ROOT} c = Sub(p, m) o = Div(c, r)""",
    "keras_l2": """v = ReduceSumSquare(p, last) e = Max(v, eps) r = Sqrt(e) i = Reciprocal(r)
        o = Mul(p, i)""",
    "torch_normalize": """r = ReduceL2(p, last) e = Clip(r, eps) size = Shape(p)
        wide = Expand(e, size) o = Div(p, wide)""",
    "scaled_before_the_sum": f"""s = Pow(p, two) h = Div(s, two) v = ReduceSum(h, last) {ROOT}
        o = Div(p, r)""",
}


def model(folder, body):
    text = f"""(float[n,64] x) => (float[n,4] y)
        <float one = {{1}}, float two = {{2}}, float half = {{-0.5}}, float eps = {{1e-6}},
        int64[1] last = {{-1}}> {{ p = MatMul(x, w) {body} y = MatMul(o, out) }}"""
    return write(folder, text, w=np.eye(64, dtype=np.float32), out=(64, 4))


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_survives_values_that_no_probe_saw(tmp_path, name):
    path = model(tmp_path, NORMS[name])
    result = lowered(path)
    assert [finding.code for finding in result.findings] == ["fp16_partial"]
    assert in_fp16(result.model).count("MatMul") == 2
    for gain in (400, 12_000):
        large = {"x": random_inputs(path, 7)["x"] * gain}
        actual = ReferenceEvaluator(str(result.model)).run(None, large)
        assert difference(actual, run(path, large), 1e-2) is None


@pytest.mark.parametrize(
    "body",
    [
        "s = Mul(p, p) t = Tanh(s) o = Mul(p, t)",
        "m = ReduceMean(p, last) g = Sigmoid(m) o = Mul(p, g)",
    ],
)
def test_a_square_or_a_mean_alone_runs_in_fp16(tmp_path, body):
    assert lowered(model(tmp_path, body)).kept == []


def test_a_refit_of_an_engine_that_has_its_norm_in_fp16_keeps_it_so(tmp_path):
    assert "Pow" in in_fp16(lowered(model(tmp_path, NORMS["t5"]), keep=[]).model)
