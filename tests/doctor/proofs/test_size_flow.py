"""The batch's size and a padded length are followed as data is, so no value has to reveal them."""

import onnx
import pytest

from enginesmith.doctor.graph.outline import Outline
from enginesmith.doctor.proofs.row_flow import Tracer
from enginesmith.doctor.proofs.size_uses import node_using_size
from tests.doctor.proofs import test_row_flow
from tests.support.builds import normal, save_graph

CONSTANTS = """<float rare = {-999}, float one = {1}, float[1, 1, 1] unit = {1}, int64 i0 = {0},
    int64 i1 = {1}, int64 i2 = {2}, int64 i4 = {4}, int64 last = {-1}, int64 big = {100},
    int64[1] a0 = {0}, int64[1] a1 = {1}, int64[1] a2 = {2}, int64[1] back = {-1}, bool go = {1},
    int64[1] end = {9999}, int64[1] four = {4}, int64[2] by4 = {-1, 4}, int64[2] a12 = {1, 2},
    int64[2] a02 = {0, 2}, int64[1, 1] top = {0}>"""
SIZES = """s = Shape(x) n = Gather(s, i0) l = Gather(s, i1) ns = Unsqueeze(n, a0)
    ls = Unsqueeze(l, a0) rows = Range(i0, n, i1) places = Range(i0, l, i1)
    ones = ConstantOfShape<value = float[1] {1}>(s)"""
# No test value is -999, so only the graph shows what `v` does to the answer.
GATE = "w = CastLike(v, x) missing = Equal(x, rare) y = Where(missing, w, x)"


def branch(condition, first, second):
    return f"""v = If<then_branch = t () => (a) {{ a = {first} }},
        else_branch = e () => (b) {{ b = {second} }}>({condition})"""


def repeat(count, start, step):
    return f"""v = Loop<body = b (int64 i, bool c, h) => (bool d, o) {{
        d = Identity(c) {step} }}>({count}, go, {start})"""


def per_row(step):
    return f"""v = Loop<body = b (int64 i, bool c) => (bool d, float[?, 4] o) {{
        d = Identity(c) row = Gather(x, i) {step} }}>(n, go)"""


def uses_of(size, axis):
    """These hold for the batch and for the length alike."""
    return {
        "Shape": f"v = Identity({size})",
        "a part of Shape": f"v = Shape<start = {axis}, end = {axis + 1}>(x)",
        "Size": "v = Size(x)",
        "the shape of a later tensor": "f = Reshape(x, by4) v = Shape<end = 1>(f)",
        "past a threshold": f"v = Greater({size}, big)",
        "a quotient": f"v = Div({size}, big)",
        "an overflow": f"m = Min({size}, big) v = Sub({size}, m)",
        "a threshold in a shape": f"""q = Div({size}s, end) k = Add(q, a1) z = ConstantOfShape(k)
            v = Size(z)""",
        "a slice past the traced sizes": f"""k = Unsqueeze(big, a0) h = Slice(ones, k, end, a{axis})
            v = ReduceSum(h)""",
        "a slice in long strides": f"""k = Unsqueeze(big, a0) h = Slice(x, a0, end, a{axis}, k)
            v = Shape<start = {axis}, end = {axis + 1}>(h)""",
        "a pool in long strides": f"""t = Transpose<perm = [{1 - axis}, 2, {axis}]>(x)
            p = MaxPool<kernel_shape = [1], strides = [100]>(t) v = Shape<start = 2>(p)""",
        "a count of chunks": f"q = SplitToSequence<axis = {axis}>(x, big) v = SequenceLength(q)",
        "a sum of ones": f"v = ReduceSum(ones, a{axis})",
        "a sum of an expanded constant": "e = Expand(one, s) v = ReduceSum(e)",
        "a softmax of ones": f"v = Softmax<axis = {axis}>(ones)",
        "a product of ones": f"t = Tile(a1, {size}s) f = CastLike(t, x) v = MatMul(f, f)",
        "a sum of copies": f"""k = Concat<axis = 0>(a1, a1, {size}s) t = Tile(unit, k)
            v = ReduceSum(t, a2)""",
        "the end of a range": f"r = Range(i0, {size}, i1) v = Gather(r, last)",
        "the maximum of a range": f"r = Range(i0, {size}, i1) v = ReduceMax(r)",
        "a table": f"v = Gather(table, {size})",
        "a column": f"k = Mod({size}s, four) v = Gather<axis = 2>(x, k)",
        "a sequence's length": f"q = SplitToSequence<axis = {axis}>(x) v = SequenceLength(q)",
        "a branch": f"c = Equal({size}, big) {branch('c', 'Neg(x)', 'Relu(x)')}",
        "a branch that is not taken": f"""c = Equal(i0, i1) f = CastLike({size}, x)
            {branch("c", "Add(x, f)", "Relu(x)")}""",
        "a loop that counts": repeat(size, "unit", "o = Add(h, one)"),
        "a loop that repeats": repeat(size, "x", "o = Neg(h)"),
        "Shape in a loop": repeat("i2", "x", "k = Size(h) f = CastLike(k, h) o = Add(h, f)"),
        "a scan that counts": f"""v = Scan<num_scan_inputs = 1, scan_input_axes = [{axis}],
            body = b (float h, float[?, 4] row) => (float o) {{ o = Add(h, one) }}>(one, ones)""",
    }


BY_BATCH = uses_of("n", 0) | {
    "its place": "v = Unsqueeze(rows, a12)",
    "a running sum of ones": "v = CumSum(ones, i0)",
    "a table cut to the batch": "t = Slice(table, a0, ns) v = Unsqueeze(t, a12)",
    "a pattern laid across the rows": """t = Tile(a12, ns) u = Slice(t, a0, ns)
        v = Unsqueeze(u, a12)""",
    "a diagonal": "g = Gather<axis = 1>(x, i0) e = EyeLike(g) v = Unsqueeze(e, a1)",
    "a triangle": "g = Gather<axis = 1>(x, i0) e = Trilu(g) v = Unsqueeze(e, a1)",
    "a place in its own row": """f = Reshape(x, by4) start = Mul(rows, l) k = Mod(rows, i2)
        j = Add(start, k) g = Gather(f, j) v = Unsqueeze(g, a1)""",
    "rows that wrap past those traced": "j = Mod(rows, big) v = Gather(x, j)",
    "the first row apart": """a = Slice(x, a0, a1) b = Slice(x, a1, end) c = Neg(a)
        v = Concat<axis = 0>(c, b)""",
    "a write to the first row": "a = Slice(x, a0, a1) c = Neg(a) v = ScatterND(x, top, c)",
    "its own data, once for each row": """k = Concat<axis = 0>(a1, a1, ns) t = Tile(x, k)
        v = ReduceSum(t, a2)""",
    "the counter of a loop over rows": per_row("f = CastLike(i, row) o = Add(row, f)"),
}
HARMLESS = {
    "a reshape": "f = Reshape(x, by4) v = Reshape(f, s)",
    "a fixed size": "v = Gather(s, i2)",
    "a size that cancels": "k = Size(x) m = Mul(n, l) v = Div(k, m)",
    "a constant for each row": "v = Mul(ones, one)",
    "a sum within fixed axes": "v = ReduceSum(ones, a2)",
    "the maximum of ones": "v = ReduceMax(ones)",
    "a while loop over rows": """more = Less(i0, n) k, v = Loop<body = b (int64 i, bool c, int64 j)
        => (bool d, int64 after, o) { after = Add(j, i1) d = Less(after, n) o = Gather(x, j)
        }>(big, more, i0)""",
    "positions": "v = Unsqueeze(places, a02)",
    "a table read by position": "g = GatherElements(table, places) v = Unsqueeze(g, a02)",
    "positions by a running sum": "v = CumSum(ones, i1)",
    "a table cut to the length": "t = Slice(table, a0, ls) v = Unsqueeze(t, a02)",
    "a table cut from length - length": """k = Sub(ls, ls) t = Slice(table, k, ls)
        v = Unsqueeze(t, a02)""",
    "x[:, -length:]": "k = Neg(ls) v = Slice(x, k, end, a1)",
    "x[:, :1]": "v = Slice(x, a0, a1, a1)",
    "a size against itself": f"""z = Shape(ones) k = Gather(z, i1) c = Equal(k, l)
        {branch("c", "Neg(x)", "Relu(x)")}""",
    "a causal mask": """k = Concat<axis = 0>(ls, ls) m = Expand(one, k) t = Trilu<upper = 0>(m)
        v = MatMul(t, x)""",
    "x[arange(n), 0]": "f = Reshape(x, by4) j = Mul(rows, l) g = Gather(f, j) v = Unsqueeze(g, a1)",
    "two passes in one batch": """f = Neg(x) both = Concat<axis = 0>(x, f) k = Shape<end = 1>(both)
        up = Add(k, a1) half = Div(up, a2) a = Slice(both, a0, half) b = Slice(both, half, k)
        v = Max(a, b)""",
    "a branch that reshapes": f"c = Equal(n, i1) {branch('c', 'Reshape(x, s)', 'Identity(x)')}",
    "a loop over rows": per_row("o = Relu(row)"),
    "a loop that fills in the rows": repeat(
        "n", "ones", "k = Reshape(i, a1) row = Gather(x, i) o = ScatterND(h, k, row)"
    ),
    "a loop over positions": """t = Loop<body = b (int64 i, bool c) => (bool d, float[?, 4] o) {
        d = Identity(c) o = Gather<axis = 1>(x, i) }>(l, go) v = Transpose<perm = [1, 0, 2]>(t)""",
}
BY_LENGTH = uses_of("l", 1) | {
    "a mean": "v = ReduceMean(x, a1)",
    "the last position": "v = Gather<axis = 1>(x, back)",
    "the last position by a slice": "v = Slice(x, back, end, a1)",
    "the last position by its number": "k = Sub(ls, a1) v = Gather<axis = 1>(x, k)",
    "a table read from the end": """k = Sub(l, places) g = GatherElements(table, k)
        v = Unsqueeze(g, a02)""",
    "positions from the end": "k = Sub(l, places) v = Unsqueeze(k, a02)",
}


def saved(folder, body):
    text = f"(float[b, t, 4] x) => (y) {CONSTANTS} {{ {SIZES} {body} {GATE} }}"
    return save_graph(folder, text, table=normal(200))


def by_batch(path, length=5):
    batches = [{"x": normal(rows, length, 4)} for rows in (1, 2, 3)]
    return Tracer(path, {"x": 0}).batch_dependence(batches, {"y": 0})


def by_length(path):
    inputs = {length: {"x": normal(2, length, 4)} for length in (1, 8, 32)}
    return Tracer(path, {"x": 0}).length_dependence(inputs, ["y"])


@pytest.mark.parametrize("kind", BY_BATCH)
def test_the_batch_can_change_an_answer(tmp_path, kind):
    assert "the size of the batch or on its place" in by_batch(saved(tmp_path, BY_BATCH[kind]))


@pytest.mark.parametrize("kind", BY_LENGTH)
def test_the_length_can_change_an_answer(tmp_path, kind):
    assert "can depend on the padded length" in by_length(saved(tmp_path, BY_LENGTH[kind]))


@pytest.mark.parametrize("kind", HARMLESS)
def test_harmless_uses_of_both(tmp_path, kind):
    path = saved(tmp_path, HARMLESS[kind])
    assert (by_batch(path), by_length(path)) == (None, None)


def test_each_size_is_followed_apart_from_the_other(tmp_path):
    assert by_batch(saved(tmp_path, BY_LENGTH["Shape"])) is None
    assert by_length(saved(tmp_path, BY_BATCH["Shape"])) is None


@pytest.mark.parametrize("kind", sorted(test_row_flow.APART.keys() - {"a branch on a shape"}))
def test_graphs_that_keep_rows_apart_use_no_size(tmp_path, kind):
    assert by_batch(test_row_flow.saved(tmp_path, test_row_flow.APART[kind]), 4) is None


def test_the_node_where_the_size_meets_the_data_is_named(tmp_path):
    assert "from node 'y' (Where) on" in by_batch(saved(tmp_path, BY_BATCH["Shape"]))


def test_the_size_is_followed_into_a_function(tmp_path):
    model = onnx.load(path := saved(tmp_path, "v = acme.Count(x)"))
    text = '<domain: "acme", opset_import: ["": 18]> Count (a) => (b) { b = Shape<end = 1>(a) }'
    model.functions.append(onnx.parser.parse_function(text))
    onnx.save(model, path)
    assert "the size of the batch" in by_batch(path)


@pytest.mark.parametrize(("is_batch", "uses"), [(True, BY_BATCH), (False, BY_LENGTH)])
def test_the_wiring_alone_shows_plain_uses(tmp_path, is_batch, uses):
    def user(body):
        model = onnx.load(path := saved(tmp_path, body))
        cast = next(node for node in model.graph.node if node.output == ["w"])
        cast.CopyFrom(onnx.helper.make_node("Cast", ["v"], ["w"], to=1))
        onnx.save(model, path)
        node = node_using_size(Outline(path), is_batch)
        return node and node.op

    for kind in ("Shape", "a part of Shape", "Size", "a sum of ones", "the maximum of a range"):
        assert user(uses[kind]) == "Where"
    for kind in ("a reshape", "a fixed size", "a constant for each row"):
        assert user(HARMLESS[kind]) is None
