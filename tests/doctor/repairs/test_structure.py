"""Constants, functions, sequences, loops and single operators."""

import numpy as np
import pytest

from tests.doctor.repairs.graphs import repair, repaired_by, write

CONSTANTS = {
    "axes_from_arithmetic": """(float[n,4,8] x) => (float[n,4,1] y)
        <int64 a = {1}, int64[1] flat = {-1}> {
        b = Add(a, a) axes = Reshape(b, flat) y = ReduceMean(x, axes) }""",
    "axes_from_the_rank": """(float[n,4,8] x) => (float[n,1,1] y) <int64 one = {1}> {
        s = Shape(x) rank = Size(s) axes = Range(one, rank, one) y = ReduceMax(x, axes) }""",
    "axis_from_a_fixed_size": """(float[n,2,8] x) => (float[n,2,1] y) <int64[1] one = {1}> {
        s = Shape(x) axes = Gather(s, one) y = ReduceMax(x, axes) }""",
    "unsupported_on_constants": """(float[n,4] x) => (float[n,4] y)
        <float[2,2] m = {1, 2, 3, 5}> { d = Det(m) y = Mul(x, d) }""",
    "in_a_branch": """(float[2,4] x, bool c) => (float[2,1] y) <int64 a = {1}, int64[1] f = {-1}> {
        y = If(c) <
          then_branch = t () => (float[2,1] p) { axes = Reshape(a, f) p = ReduceMean(x, axes) },
          else_branch = e () => (float[2,1] q) { q = ReduceMax(x, f) }> }""",
    "dead_branch": """(float[2,2] x) => (float[2,2] y) <int64 four = {4}> {
        size = Size(x) c = Equal(size, four)
        y = If(c) <
          then_branch = t () => (float[2,2] p) { p = Relu(x) },
          else_branch = e () => (float[2,2] q) { d = Det(x) q = Mul(x, d) }> }""",
}


@pytest.mark.parametrize("name", CONSTANTS)
def test_computed_constants(tmp_path, name):
    assert repaired_by(write(tmp_path, CONSTANTS[name])) == ["constants_folded"]


SEQUENCES = {
    "uneven_chunks": """(float[n,7] x) => (float[n,3] y, float[n,1] z)
        <int64 size = {3}, int64 first = {0}, int64 last = {-1}> {
        q = SplitToSequence<axis = 1>(x, size) y = SequenceAt(q, first)
        z = SequenceAt(q, last) }""",
    "unbind_and_stack": """(float[n,3,2] x) => (float[3,n,2] y) {
        q = SplitToSequence<axis = 1, keepdims = 0>(x)
        y = ConcatFromSequence<axis = 0, new_axis = 1>(q) }""",
    "sizes_and_length": """(float[n,5] x) => (float[n,3] y) <int64[2] sizes = {2, 3},
        int64 one = {1}> {
        q = SplitToSequence<axis = -1>(x, sizes) count = SequenceLength(q)
        last = Sub(count, one) y = SequenceAt(q, last) }""",
    "halves_of_a_free_axis": """(float[n,s] x) => (float[n,h] y)
        <int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64 last = {-1}> {
        sizes = Shape(x) length = Gather(sizes, one) half = Div(length, two)
        q = SplitToSequence<axis = 1>(x, half) a = SequenceAt(q, zero) b = SequenceAt(q, last)
        y = Sub(a, b) }""",
    "chosen_by_an_input": """(float[n,4] x, int64 i) => (float[n,1] y) {
        q = SplitToSequence<axis = 1>(x) y = SequenceAt(q, i) }""",
    "insert_and_erase": """(float[n,2] x) => (float[n,4] y) <int64 first = {0}> {
        r = Relu(x) e = Exp(x) a = SequenceConstruct(x, r) b = SequenceInsert(a, e, first)
        c = SequenceErase(b) y = ConcatFromSequence<axis = 1>(c) }""",
    "appended_in_a_loop": """(float[n,2] x) => (float[n,6] y) <int64 steps = {3}, bool yes = {1}> {
        empty = SequenceEmpty()
        last, q = Loop(steps, yes, x, empty) <body = b (int64 i, bool go, float[n,2] h,
          seq(float[n,2]) list) => (bool on, float[n,2] next, seq(float[n,2]) more) {
            on = Identity(go) next = Cos(h) more = SequenceInsert(list, next) }>
        y = ConcatFromSequence<axis = 1>(q) }""",
}


@pytest.mark.parametrize("opset", [13, 18])
@pytest.mark.parametrize("name", SEQUENCES)
def test_sequences(tmp_path, name, opset):
    assert repaired_by(write(tmp_path, SEQUENCES[name], opset)) == ["sequences_removed"]


def test_a_cause_inside_a_local_function(tmp_path):
    text = """(float[n,4] x) => (float[n,4] y) { h = local.Block<k = 2.0>(x)
        y = local.Block<k = 3.0>(h) }
        <domain: "local", opset_import: ["": 18, "com.microsoft": 1]>
        Block <k> (a) => (b) { b = com.microsoft.QuickGelu<alpha: float = @k>(a) }"""
    assert repaired_by(write(tmp_path, text)) == ["functions_inlined", "fused_ops_split"]


@pytest.mark.parametrize(
    ("text", "opset"),
    [
        ("(float[n,6,6] x) => (float[n,4,8] y) <int64[2] k = {4, 8}> "
         "{ y = CenterCropPad<axes = [1, 2]>(x, k) }", 18),
        ("(float[n,4] x, int64[n] t) => (float[n] y) "
         '{ y = SoftmaxCrossEntropyLoss<reduction = "none">(x, t) }', 18),
        ("(float[2,2,3] x) => (float[2,4,4,2] y) <int64[4] k = {2, 1, 4, 4}> "
         "{ y = AffineGrid(x, k) }", 20),
        ("(float[2,3,4,8] q, float[2,3,6,8] k, float[2,3,6,10] v) => (float[2,3,4,10] y) "
         "{ y = Attention(q, k, v) }", 23),
        ("(float[2,3,4,8] q, float[2,3,6,8] k) => (float[2,3,4,8] y, float[2,3,4,6] scores) "
         '{ y, "", "", scores = Attention(q, k, k) }', 23),
    ],
)  # fmt: skip
def test_operators_with_a_function_body(tmp_path, text, opset):
    assert "operators_expanded" in repaired_by(write(tmp_path, text, opset))


GROWING = """(float[2,1] x) => (float[2,k] y, float[t,2,1] z) <int64 steps = {%d}, bool yes = {1}> {
    y, z = Loop(steps, yes, x) <body = b (int64 i, bool go, float[2,j] all)
      => (bool on, float[2,l] more, float[2,1] new) <int64[1] last = {1}> {
        mean = ReduceMean(all, last) f = Cast<to = 1>(i) new = Add(mean, f)
        more = Concat<axis = 1>(all, new) on = Identity(go) }> }"""


def test_a_growing_loop_is_unrolled(tmp_path):
    assert repaired_by(write(tmp_path, GROWING % 5)) == ["loop_unrolled"]


def test_a_long_loop_keeps_its_failure(tmp_path):
    path = write(tmp_path, GROWING % 1000)
    result = repair(path)
    assert (result.model, result.steps) == (path, [])
    assert "Recurrence" in str(result.failure)


@pytest.mark.parametrize("largest", [0, 1])
def test_topk_in_rounds_with_masked_scores(tmp_path, largest):
    text = f"""(float[n,9000] x) => (float[n,8000] v, int64[n,8000] i) <int64[1] k = {{8000}}> {{
        m = Add(x, masked) v, i = TopK<largest = {largest}>(m, k) }}"""
    masked = np.where(np.arange(9000) % 2, 0, -np.inf).astype(np.float32)
    assert repaired_by(write(tmp_path, text, masked=masked)) == ["topk_split"]


@pytest.mark.parametrize("reduction", ["add", "mul", "max", "min"])
def test_scatter_with_repeated_indices(tmp_path, reduction):
    text = f"""(float[4,3,n] x, float[2,2,n] u) => (float[4,3,n] y) {{
        y = ScatterND<reduction = "{reduction}">(x, at, u) }}"""
    at = np.array([[[0, 1], [3, 2]], [[-1, -1], [3, 2]]])
    assert repaired_by(write(tmp_path, text, at=at)) == ["scatter_split"]


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("target", [", scales", ", , sizes"])
def test_antialiased_resize(tmp_path, mode, target):
    text = f"""(float[n,3,16,20] x) => (float[n,3,h,w] y)
        <float[4] scales = {{1, 1, 0.4, 0.55}}, int64[2] tail = {{7, 9}}> {{
        lead = Shape<end = 2>(x) sizes = Concat<axis = 0>(lead, tail)
        y = Resize<antialias = 1, mode = "{mode}">(x, {target}) }}"""
    assert repaired_by(write(tmp_path, text)) == ["resize_as_matmul"]
