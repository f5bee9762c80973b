"""Rows are followed by the graph's structure, so a leak shows whatever the values are."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from enginesmith.backends.onnxruntime import Session, session_options
from enginesmith.doctor.proofs.row_flow import MOST_ROWS, Tracer
from tests.support.builds import CASES, normal, save_graph

CONSTANTS = """<float zero = {0}, float huge = {1e30}, int64 i0 = {0}, int64 i1 = {1},
    int64 i4 = {4}, int64[1] a0 = {0}, int64[1] a1 = {1}, int64[1] a2 = {2}, int64[1] back = {-1},
    int64[1] far = {-9}, int64[2] by4 = {-1, 4}, int64[3] cube = {-1, 4, 4}, bool go = {1},
    int64[6] shift = {1, 0, 0, -1, 0, 0}, int64[6] slide = {0, 1, 0, 0, -1, 0}>"""
RARE = """big = Greater(x, huge) f = Cast<to = 1>(big) m = ReduceMax<keepdims = 0>(f)
    c = Cast<to = 9>(m)"""
COUNT = "s = Shape(x) n = Gather(s, i0) r = Range(i0, n, i1)"
FIRST = "col = Gather<axis = 2>(x, i0)"
FLAT = f"{COUNT} flat = Reshape(x, by4) start = Mul(r, i4) {FIRST}"
BRANCHES = "then_branch = t () => (float a) { a = %s }, else_branch = e () => (float b) { b = %s }"


def branches(first, second):
    return BRANCHES.replace("float", "float[k, 4, 4]") % (first, second)


def per_row(index):
    return f"""{COUNT} y = Loop<body = b (int64 i, bool c) => (bool d, float[4, 4] o) {{
        d = Identity(c) {index} row = Gather(x, j) o = Relu(row) }}>(n, go)"""


def in_steps(step):
    return f"""many = Mul(i4, i4) y = Loop<body = b (int64 i, bool c, float[k, 4, 4] h)
        => (bool d, float[k, 4, 4] o) {{ d = Identity(c) {step} }}>(many, go, x)"""


CROSSING = {
    "a rare value zeroes all": f"{RARE} y = Where(c, zero, x)",
    "a rare value takes a branch": f"{RARE} y = If<{branches('Neg(x)', 'Relu(x)')}>(c)",
    "in a branch for other sizes": f"""{COUNT} c = Equal(n, i1)
        y = If<{branches("Softmax<axis = 0>(x)", "Relu(x)")}>(c)""",
    "a count, read from a shape": """big = Greater(x, huge) at = NonZero(big) s = Size(at)
        f = Cast<to = 1>(s) y = Add(x, f)""",
    "indices from the data": f"""{FIRST} top = ReduceMin<keepdims = 0>(col, a1)
        big = Greater(top, huge) i = Cast<to = 7>(big) {COUNT} j = Sub(r, i) y = Gather(x, j)""",
    "an unbounded index into merged axes": f"""{FLAT} top = ReduceMax<keepdims = 0>(col, a1)
        big = Greater(top, huge) i = Cast<to = 7>(big) j = Add(start, i) y = Gather(flat, j)""",
    "rows reversed": "y = Slice(x, back, far, a0, back)",
    "rows shifted": "y = Pad(x, shift)",
    "rows against rows": f"{FIRST} t = Transpose(col) g = MatMul(col, t) y = MatMul(g, col)",
    "einsum over the batch": 'y = Einsum<equation = "bij,cjk->bik">(x, x)',
    "axes swapped by a reshape": "t = Transpose<perm = [1, 0, 2]>(x) y = Reshape(t, cube)",
    "the batch as time": "all, h = RNN<hidden_size = 4>(x, w, w) y = Squeeze(all, a1)",
    "a loop over rows, off by one": per_row("j = Sub(i, i1)"),
    "a step of a loop": in_steps("o = Softmax<axis = 0>(h)"),
    "a loop that the data ends": in_steps("o = Relu(h)").replace(
        "d = Identity(c)", RARE.replace("c = Cast<to = 9>(m)", "d = Less(m, huge)")
    ),
}
APART = {
    "a rare value zeroes its row": """big = Greater(x, huge) f = Cast<to = 1>(big)
        m = ReduceMax(f, a1) c = Cast<to = 9>(m) y = Where(c, zero, x)""",
    "attention with merged heads": """flat = Reshape(x, by4) p = Gemm(flat, square)
        q = Reshape(p, cube) k = Transpose<perm = [0, 2, 1]>(x) a = MatMul(q, k)
        s = Softmax(a) y = MatMul(s, x)""",
    "time first inside": """t = Transpose<perm = [1, 0, 2]>(x)
        all, h = RNN<hidden_size = 4>(t, w, w) s = Squeeze(all, a1)
        y = Transpose<perm = [1, 0, 2]>(s)""",
    "x[arange(n), argmax]": f"""{FLAT} i = ArgMax<axis = 1, keepdims = 0>(col) j = Add(i, start)
        y = Gather(flat, j)""",
    "the same by GatherND": f"""{COUNT} {FIRST} i = ArgMax<axis = 1>(col) rows = Unsqueeze(r, a1)
        both = Concat<axis = 1>(rows, i) y = GatherND(x, both)""",
    "a write to each row's own place": f"""{COUNT} {FIRST} i = ArgMax<axis = 1>(col)
        rows = Unsqueeze(r, a1) both = Concat<axis = 1>(rows, i) y = ScatterND(x, both, col)""",
    "sorting within a row": "v, i = TopK<axis = 1>(x, a2) y = GatherElements<axis = 1>(x, i)",
    "a branch on a shape": f"{COUNT} c = Equal(n, i1) y = If<{branches('Neg(x)', 'Relu(x)')}>(c)",
    "a loop over rows": per_row("j = Identity(i)"),
    "a long loop": in_steps("o = Softmax<axis = 1>(h)"),
    "a list of rows": "rows = SplitToSequence(x) y = ConcatFromSequence<axis = 0>(rows)",
    "einsum within rows": 'y = Einsum<equation = "...ij,...jk->...ik">(x, x)',
    "a shift within rows": "y = Pad(x, slide)",
}


def saved(folder, body):
    text = f"(float[k, 4, 4] x) => (y) {CONSTANTS} {{ {body} }}"
    return save_graph(folder, text, w=normal(1, 4, 4), square=normal(4, 4))


def follow(path, x):
    return Tracer(path, {"x": 0}).batch_dependence([{"x": x}], {"y": 0})


@pytest.mark.parametrize("kind", CROSSING)
def test_rows_that_can_reach_each_other(tmp_path, kind):
    found = follow(saved(tmp_path, CROSSING[kind]), normal(3, 4, 4))
    assert "can depend on the other rows" in found


@pytest.mark.parametrize("kind", APART)
def test_rows_that_cannot(tmp_path, kind):
    assert follow(saved(tmp_path, APART[kind]), normal(3, 4, 4)) is None


@pytest.mark.parametrize("kind", [kind for kind in APART if "loop" not in kind])
def test_rows_stay_apart_in_the_largest_batch(tmp_path, kind):
    assert follow(saved(tmp_path, APART[kind]), normal(MOST_ROWS, 4, 4)) is None


@pytest.mark.parametrize("period", [4, 8, 64, MOST_ROWS - 1])
def test_rows_far_from_each_other_are_told_apart(tmp_path, period):
    path = saved(
        tmp_path, f"{COUNT} p = Constant<value_int = {period}>() j = Mod(r, p) y = Gather(x, j)"
    )
    assert follow(path, normal(period, 4, 4)) is None
    assert "can depend on the other rows" in follow(path, normal(period + 1, 4, 4))


def test_an_assignment_through_a_mask_keeps_rows_apart():
    assert follow(CASES / "masked_assign.onnx", normal(3, 8)) is None


def steps(axis):
    moved = [[1, 0, 2], [0, 2, 1], [2, 1, 0]][axis]
    return st.sampled_from(
        [
            f"OUT = Softmax<axis = {axis}>(IN)",
            f"OUTm = ReduceMean(IN, a{axis}) OUT = Sub(IN, OUTm)",
            f"OUT = Transpose<perm = {moved}>(IN)",
            f"OUT = Slice(IN, back, far, a{axis}, back)",
            f"OUTc = Concat<axis = {axis}>(IN, x) "
            f"OUT, OUTr = Split<axis = {axis}, num_outputs = 2>(OUTc)",
            "OUT = MatMul(IN, x)",
            "OUT = Add(IN, x)",
            "OUTf = Reshape(IN, by4) OUTg = Gemm(OUTf, square) OUT = Reshape(OUTg, cube)",
        ]
    )


@settings(max_examples=60)
@given(st.lists(st.integers(0, 2).flatmap(steps), min_size=1, max_size=4))
def test_it_agrees_with_what_a_nan_reaches(tmp_path_factory, chain):
    names = ["x", *(f"v{number}" for number in range(1, len(chain))), "y"]
    nodes = (
        step.replace("IN", before).replace("OUT", after)
        for step, before, after in zip(chain, names, names[1:], strict=False)
    )
    path, x = saved(tmp_path_factory.mktemp("chain"), " ".join(nodes)), normal(4, 4, 4)
    session, leaks = Session(path, session_options(as_written=True)), False
    for row in range(4):
        spoilt = np.where(np.arange(4).reshape(4, 1, 1) == row, np.nan, x)
        leaks |= np.isnan(np.delete(session.run({"x": spoilt})["y"], row, 0)).any()
    assert (follow(path, x) is not None) == leaks
