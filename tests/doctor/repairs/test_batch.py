"""Each graph is written for B rows, as an exporter leaves it."""

import re

import numpy as np
import onnx
import pytest

from enginesmith.doctor.repairs import free_batch
from tests.doctor.repairs import graphs
from tests.doctor.repairs.graphs import build, difference, random_inputs, run, run_in_parts

GRAPHS = {
    "flatten": """(float[N,2,4,4] x) => (float[N,4] y) <int64[2] t = {B, 32}> {
        f = Reshape(x, t) y = MatMul(f, w32) }""",
    "flatten_the_rest": """(float[N,2,4,4] x) => (float[N,32] y) <int64[2] t = {B, -1}> {
        y = Reshape<allowzero = 1>(x, t) }""",
    "heads_merged_with_the_batch": """(float[N,5,4] x) => (float[N,5,4] y)
        <int64[4] apart = {B, 5, 2, 2}, int64[3] merged = {B*2, 5, 2}, int64[4] back = {B, 2, 5, 2},
         int64[3] whole = {B, 5, 4}, int64[3] scores = {B*2, 5, 5},
        float[5] ramp = {0, 1, 2, 3, 4}> {
        a = Reshape(x, apart) b = Transpose<perm = [0, 2, 1, 3]>(a) q = Reshape(b, merged)
        k = Transpose<perm = [0, 2, 1]>(q) s = MatMul(q, k) bias = Expand(ramp, scores)
        m = Add(s, bias) p = Softmax(m) o = MatMul(p, q) c = Reshape(o, back)
        d = Transpose<perm = [0, 2, 1, 3]>(c) y = Reshape(d, whole) }""",
    "sequence_first": """(float[N,5,4] x) => (float[N,5,4] y)
        <int64[3] heads = {5, B*2, 2}, int64[2] flat = {B*5, 4}, int64[3] back = {5, B, 4}> {
        t = Transpose<perm = [1, 0, 2]>(x) h = Reshape(t, heads) q = Transpose<perm = [1, 0, 2]>(h)
        p = Softmax<axis = 1>(q) u = Transpose<perm = [1, 0, 2]>(p) f = Reshape(u, flat)
        g = Gemm(f, w4) r = Reshape(g, back) y = Transpose<perm = [1, 0, 2]>(r) }""",
    "class_token": """(float[N,3,4] x) => (float[N,6,4] y)
        <int64[3] t = {B, 1, 4}, int64[3] times = {B, 1, 1}, float[1,1,4] token = {1, 2, 3, 4}> {
        a = Expand(token, t) b = Tile(token, times) c = ConstantOfShape<value = float[1] {7}>(t)
        y = Concat<axis = 1>(a, b, c, x) }""",
    "resize": """(float[N,2,4,4] x) => (float[N,2,8,6] y) <int64[4] t = {B, 2, 8, 6}> {
        y = Resize<mode = "linear">(x, , , t) }""",
    "slice_and_expand": """(float[N,4] x) => (float[N,3] y)
        <int64[2] from = {0, 1}, int64[2] to = {B, 2}, int64[2] t = {B, 3}> {
        s = Slice(x, from, to) y = Expand(s, t) }""",
    "initial_state": """(float[N,3,4] x) => (float[N,2] y) <int64[3] t = {1, B, 2},
        int64[1] a = {0}> {
        steps = Transpose<perm = [1, 0, 2]>(x) h = ConstantOfShape(t)
        all, last = GRU<hidden_size = 2, linear_before_reset = 1>(steps, wi, wh, , , h)
        y = Squeeze(last, a) }""",
    "one_position_of_each_row": """(float[N,4,2] x, int64[N] at) => (float[N,2] y)
        <int64 zero = {0}, int64 end = {B*4}, int64 step = {4}> {
        starts = Range(zero, end, step) i = Add(starts, at) f = Flatten<axis = 2>(x)
        y = Gather(f, i) }""",
    "indexed_by_row_number": """(float[N,4,2] x) => (float[N,2] y, float[N,4,2] z) {
        y = GatherND(x, places) e = Exp(y) z = ScatterND(x, places, e) }""",
    "stored_mask_read_by_row": """(float[N,4] x) => (float[N,4] y)
        <int64 zero = {0}, int64 one = {1}, int64[2] t = {B, 4}, float[4] ramp = {0, 1, 2, 3}> {
        mask = Expand(ramp, t) sizes = Shape(x) count = Gather(sizes, zero)
        i = Range(zero, count, one) a = Gather(mask, i) b = Reshape(mask, sizes)
        y = Sum(x, a, b) }""",
    "constant_output": """(float[N,4] x) => (float[N,4] y, float[N,2] z) <int64[2] t = {B, 2}> {
        y = Relu(x) z = ConstantOfShape<value = float[1] {7}>(t) }""",
    "free_length": """(float[N,s,4] x) => (float[N,s,2,2] y) <int64[1] b = {B},
        int64[2] h = {2, 2}> {
        l = Shape<start = 1, end = 2>(x) t = Concat<axis = 0>(b, l, h) y = Reshape(x, t) }""",
    "in_a_loop": """(float[N,4] x) => (float[N,4] y) <int64 steps = {2}, bool yes = {1},
        int64[2] t = {B, 4}> {
        h = ConstantOfShape(t)
        y = Loop(steps, yes, h) <body = b (int64 i, bool go, float[N,4] v)
        => (bool on, float[N,4] u) {
            on = Identity(go) a = Add(v, x) r = Reshape(a, t) u = MatMul(r, w4) }> }""",
}  # fmt: skip


def write(folder, name, rows, declared):
    text = re.sub(r"\bB(?:\*(\d))?", lambda match: str(rows * int(match[1] or 1)), GRAPHS[name])
    weights = {"w32": (32, 4), "w4": (4, 4), "wi": (1, 6, 4), "wh": (1, 6, 2)}
    places = np.array([[row, 2] for row in range(rows)])
    return graphs.write(folder, re.sub(r"\bN\b", str(declared), text), places=places, **weights)


@pytest.mark.parametrize("rows", [1, 2, 3])
@pytest.mark.parametrize("name", GRAPHS)
def test_a_fixed_batch_is_freed(tmp_path, name, rows):
    path = write(tmp_path, name, rows, declared=rows)
    result = free_batch(path, tmp_path)
    assert result.failure is None

    graph = onnx.load(result.model).graph
    leading = {
        value.type.tensor_type.shape.dim[0].dim_param for value in (*graph.input, *graph.output)
    }
    assert leading == {"batch"}
    assert graphs.edge_names(result.model) == graphs.edge_names(path)
    parts = [random_inputs(path, seed) for seed in range(5)]
    inputs = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
    expected = run_in_parts(path, inputs, rows)
    assert difference(run(result.model, inputs), expected) is None
    first = run(result.model, {key: data[:1] for key, data in inputs.items()})
    assert difference(first, [data[:1] for data in expected]) is None
    if rows == 2:
        assert build(result.model) is None


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("name", ["flatten", "heads_merged_with_the_batch", "sequence_first"])
def test_a_baked_batch_is_repaired(tmp_path, name, rows):
    path = write(tmp_path, name, rows, declared="n")
    assert graphs.repaired_by(path, rows=rows) == ["batch_unbaked"]


@pytest.mark.parametrize(
    ("rows", "call"), [(2, "Squeeze(x)"), (1, "Flatten<axis = 0>(x)")], ids=["squeeze", "flatten"]
)
@pytest.mark.parametrize("opset", [11, 18])
def test_a_pooled_feature_keeps_its_batch_axis(tmp_path, rows, call, opset):
    text = f"(float[{rows},4,1,1] x) => (float[{rows},3] y) {{ f = {call} y = MatMul(f, w) }}"
    result = free_batch(graphs.write(tmp_path, text, opset, w=(4, 3)), tmp_path)
    assert result.findings[0].code == "batch_freed"
    assert build(result.model) is None
    for count in (1, 5):
        assert run(result.model, {"x": np.ones((count, 4, 1, 1))})[0].shape == (count, 3)


def test_a_free_batch_is_left_alone(tmp_path):
    path = graphs.write(tmp_path, "(float[n,4] x) => (float[n,4] y) { y = Relu(x) }")
    result = free_batch(path, tmp_path)
    assert (result.model, result.steps, result.failure) == (path, [], None)


def test_rows_that_are_mixed_are_refused_by_name(tmp_path):
    text = """(float[2,6] x) => (float[3,4] y) <int64[2] t = {3, 4}> { [mix] y = Reshape(x, t) }"""
    result = free_batch(graphs.write(tmp_path, text), tmp_path)
    assert result.failure is not None
    assert result.findings[0].code == "batch_not_freed"
    assert "'mix' (Reshape)" in result.findings[0].message
