"""ONNX Runtime computes fp16 in fp32 on a CPU, so ONNX's own evaluator judges these graphs."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from enginesmith.doctor.precision import PrecisionError, to_fp16
from tests.doctor.repairs import graphs
from tests.doctor.repairs.graphs import build, difference, random_inputs, run, write

CHAIN = """(float[n,16] x) => (float[n,16] y) {
    [project] p = MatMul(x, w) [grow] s = Mul(p, gain) [shrink] d = Div(s, gain)
    r = Relu(d) [output] y = MatMul(r, v) }"""


def chain(folder, gain, name="model.onnx"):
    weights = {"w": np.eye(16, dtype=np.float32), "v": (16, 16), "gain": np.float32(gain)}
    return write(folder, CHAIN, name=name, **weights)


def lowered(path, **options):
    cases = [random_inputs(path, seed) for seed in range(3)]
    result = to_fp16(path, cases, path.parent / "work", **options)
    onnx.checker.check_model(result.model, full_check=True)
    assert graphs.edge_names(result.model) == graphs.edge_names(path)
    for case in cases:
        actual, expected = ReferenceEvaluator(str(result.model)).run(None, case), run(path, case)
        assert [one.dtype for one in actual] == [one.dtype for one in expected]
        assert difference(actual, expected, 1e-2) is None
        assert difference(run(result.model, case), expected, 1e-2) is None
    assert build(result.model) is None
    return result


def in_fp16(path):
    """The operators that write fp16, other than casts."""
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    half = onnx.TensorProto.FLOAT16
    names = {value.name for value in graph.value_info if value.type.tensor_type.elem_type == half}
    return [
        node.op_type for node in graph.node if node.output[0] in names and node.op_type != "Cast"
    ]


def test_ordinary_values_leave_nothing_in_fp32(tmp_path):
    result = lowered(chain(tmp_path, 1))
    assert (result.kept, result.findings) == ([], [])
    assert len(in_fp16(result.model)) == 5


def test_only_the_nodes_that_overflow_stay(tmp_path):
    result = lowered(chain(tmp_path, 60000))
    assert result.kept == ["grow", "shrink"]
    assert in_fp16(result.model) == ["MatMul", "Relu", "MatMul"]
    [finding] = result.findings
    assert (finding.code, finding.node) == ("fp16_overflow", "grow")
    assert all(name in finding.message for name in result.kept)


def test_values_that_would_vanish_stay(tmp_path):
    result = lowered(chain(tmp_path, 1e-6))
    assert {"grow", "shrink"} <= set(result.kept)
    assert [finding.code for finding in result.findings] == ["fp16_partial"]


def test_a_large_constant_keeps_its_reader(tmp_path):
    text = """(float[n,4] x) => (float[n,4] y) {
        k = Constant<value = float {100000}>() t = Tanh(x) [shrink] d = Div(t, k) y = Add(d, t) }"""
    assert "shrink" in lowered(write(tmp_path, text)).kept


def test_an_epsilon_does_not_become_zero(tmp_path):
    text = """(float[n,4] x) => (float[n,4] y) <float eps = {1e-12}> {
        r = Relu(x) d = Max(r, eps) y = Div(r, d) }"""
    assert lowered(write(tmp_path, text)).kept == []


MASKS = {
    "scaled": "f = Cast<to = 1>(mask) i = Sub(one, f) m = Mul(i, lowest) a = Add(scores, m)",
    "chosen": "b = Cast<to = 9>(mask) a = Where(b, scores, lowest)",
    "filled": """b = Cast<to = 9>(mask) size = Shape(scores)
        all = ConstantOfShape<value = float[1] {-3.4028234e38}>(size) zero = Sub(one, one)
        m = Where(b, zero, all) a = Add(scores, m)""",
}


@pytest.mark.parametrize("fill", ["-3.4028234e38", "-1e9"])
@pytest.mark.parametrize("form", MASKS)
def test_attention_with_a_mask_runs_in_fp16(tmp_path, form, fill):
    text = f"""(float[n,s,4] x, int64[n,1,s] mask) => (float[n,s,4] y)
        <float one = {{1}}, float lowest = {{{fill}}}> {{
        k = Transpose<perm = [0, 2, 1]>(x) scores = MatMul(x, k) {MASKS[form]}
        p = Softmax(a) y = MatMul(p, x) }}"""
    path = write(tmp_path, text)
    result = lowered(path)
    assert result.kept == []
    assert "Softmax" in in_fp16(result.model)
    padding = {"x": random_inputs(path)["x"], "mask": np.zeros((2, 1, 6), np.int64)}
    actual = ReferenceEvaluator(str(result.model)).run(None, padding)
    assert difference(actual, run(path, padding), 1e-2) is None


def test_a_fill_that_reaches_an_output_keeps_its_value(tmp_path):
    text = """(float[n,4] x, bool[n,4] mask) => (float[n,4] y) <float lowest = {-1e30}> {
        [fill] y = Where(mask, x, lowest) }"""
    assert lowered(write(tmp_path, text)).kept == ["fill"]


def test_sizes_scales_and_branches_stay_exact(tmp_path):
    text = """(float[1,1,1,2049] x, bool c)
        => (float[1,1,1,4098] y, float[1,1,1,2049] z, int64[4] k)
        <float[4] scales = {1, 1, 1, 2}> {
        t = Tanh(x) y = Resize(t, , scales) s = Shape(t) f = Cast<to = 1>(s) m = Mul(f, scales)
        k = Cast<to = 7>(m)
        z = If(c) <then_branch = a () => (float[1,1,1,2049] p) { p = Exp(t) },
                   else_branch = b () => (float[1,1,1,2049] q) { q = Neg(t) }> }"""
    path = write(tmp_path, text)
    result = lowered(path)
    assert in_fp16(result.model) == ["Tanh", "Resize"]
    assert run(result.model, random_inputs(path))[2][3] == 4098


def test_a_refit_repeats_the_choice_and_the_names(tmp_path):
    first = lowered(chain(tmp_path, 60000))
    again = lowered(chain(tmp_path, 1, "new.onnx"), keep=first.kept)
    assert again.kept == first.kept
    assert graphs.inner_names(again.model) == graphs.inner_names(first.model)


def test_a_refit_that_overflows_elsewhere_is_refused(tmp_path):
    with pytest.raises(PrecisionError) as raised:
        lowered(chain(tmp_path, 60000), keep=[])
    finding = raised.value.finding
    assert (finding.severity, finding.code, finding.node) == ("error", "fp16_overflow", "grow")


def test_an_fp16_graph_is_left_as_it_is(tmp_path):
    path = lowered(chain(tmp_path, 1)).model
    result = to_fp16(path, [], tmp_path)
    assert (result.model, result.findings[0].code) == (path, "precision_unchanged")


def test_a_model_that_cannot_run_is_refused(tmp_path):
    path = write(tmp_path, "(float[2] x) => (float[2] y) { y = local.Unknown(x) }")
    with pytest.raises(PrecisionError, match="ONNX Runtime") as raised:
        to_fp16(path, [random_inputs(path)], tmp_path)
    assert "Unknown" in raised.value.finding.detail
