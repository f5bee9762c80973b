"""`y[mask] = ...` as PyTorch's two exporters and tf2onnx write it."""

import numpy as np
import pytest

from tests.doctor.repairs.graphs import difference, random_inputs, repair, run, write

GRAPH = """(float[n,3,4] x) => (float[n,3,4] y) <float half = {{0.5}}, int64 zero = {{0}},
    int64[1] flat = {{-1}}, int64[1] start = {{0}}, int64[1] one = {{1}}, int64[1] four = {{4}}> {{
    b = Cos(x) size = Shape(x) {} }}"""
ELEMENTS = "m = Greater(x, half) z = NonZero(m) at = Transpose(z) "
ROWS = """c = Gather<axis = 2>(x, zero) m = Greater(c, half) z = NonZero(m) at = Transpose(z)
    u = Unsqueeze(m, flat) """
SPREAD = "e = Expand(%s, size) z2 = NonZero(e) to = Transpose(z2) "
TORCHSCRIPT = """r = Reshape(v, flat) k = Shape<end = 1>(to) s = Slice(r, start, k, start)
    y = ScatterND(x, to, s)"""
COUNT = "f = Reshape(m, flat) i = Cast<to = 7>(f) k = ReduceSum(i) "
DYNAMO = COUNT + "w = Expand(v, k) r = Reshape(w, flat) y = ScatterND(x, at, r)"
DYNAMO_ROWS = f"""{COUNT} ks = Concat<axis = 0>(k, four) w = Expand(v, ks) r = Reshape(w, flat)
    y = ScatterND(x, to, r)"""
# y[:, :, m] = v: the places along each axis, spread over one another.
COLUMNS = """c = Gather(x, zero) d = Gather(c, zero) m = Greater(d, half) z = NonZero(m)
    k = Squeeze(z, start) n = Gather(size, zero) step = Squeeze(one) r = Range(zero, n, step)
    r1 = Unsqueeze(r, flat) i = Unsqueeze(r1, flat) j = Constant<value = int64[3,1] {0, 1, 2}>()
    ij = Add(i, j) all = Add(ij, k) grid = Shape(all) axes = Shape(grid)
    ones = ConstantOfShape<value = int64[1] {1}>(axes) same = Mul(grid, ones)
    ei = Expand(i, same) ej = Expand(j, grid) ek = Expand(k, grid) ui = Unsqueeze(ei, flat)
    uj = Unsqueeze(ej, flat) uk = Unsqueeze(ek, flat) at = Concat<axis = -1>(ui, uj, uk) """
FORMS = {
    "columns_number": COLUMNS + "v = Expand(half, grid) y = ScatterND(x, at, v)",
    "columns_increased": COLUMNS + "g = Gather<axis = 2>(x, k) s = Add(g, half) "
    "v = Reshape(s, grid) y = ScatterND(x, at, v)",
    "tuple_from_where": ELEMENTS + "i, j, k = Split<axis = 1, num_outputs = 3>(at) "
    "three = Sub(four, one) a = Mul(i, three) c = Add(a, j) d = Mul(c, four) e = Add(d, k) "
    "f = Reshape(b, flat) g = Gather(f, e) v = Reshape(g, flat) y = ScatterND(x, at, v)",
    "torchscript": ELEMENTS + SPREAD % "m" + "v = GatherND(b, at) " + TORCHSCRIPT,
    "torchscript_rows": ROWS + SPREAD % "u" + "v = GatherND(b, at) " + TORCHSCRIPT,
    "masked_scatter": ELEMENTS + SPREAD % "m" + "v = Sin(x) " + TORCHSCRIPT,
    "dynamo_number": ELEMENTS + "v = Neg(half) " + DYNAMO,
    "dynamo_logarithm": ELEMENTS + "g = GatherND(x, at) l = Log(g) v = Mul(l, half) " + DYNAMO,
    "dynamo_one_row": ROWS + SPREAD % "u" + "v = Identity(row) " + DYNAMO_ROWS,
    "layer_on_rows": ROWS + "g = GatherND(b, at) p = MatMul(g, matrix) v = Add(p, row) "
    "y = ScatterND(x, at, v)",
    "accumulated": ELEMENTS + 'v = GatherND(b, at) y = ScatterND<reduction = "add">(x, at, v)',
    "mask_computed_twice": ELEMENTS + "m2 = Greater(x, half) z2 = NonZero(m2) to = Transpose(z2) "
    "v = GatherND(b, to) y = ScatterND(x, at, v)",
    "tf2onnx": "m = Greater(x, half) f = Cast<to = 1>(m) z = NonZero(f) t = Transpose(z) "
    "i = Cast<to = 6>(t) at = Cast<to = 7>(i) v = GatherND(b, at) y = ScatterND(x, at, v)",
    "one_after_another": ELEMENTS + "v = GatherND(b, at) p = ScatterND(x, at, v) "
    "m2 = Less(p, half) z2 = NonZero(m2) to = Transpose(z2) g = GatherND(p, to) w = Neg(g) "
    "y = ScatterND(p, to, w)",
}


def model(folder, body):
    return write(folder, GRAPH.format(body), row=(4,), matrix=(4, 4))


@pytest.mark.parametrize("name", FORMS)
def test_an_assignment_becomes_a_choice(tmp_path, name):
    path = model(tmp_path, FORMS[name])
    result = repair(path)
    assert (result.failure, [one.code for one in result.findings]) == (None, ["mask_as_where"])
    for shift in (-10, 10):  # No place is selected, then every place.
        inputs = {"x": random_inputs(path)["x"] + np.float32(shift)}
        assert difference(run(result.model, inputs), run(path, inputs)) is None


@pytest.mark.parametrize(
    "values",
    [
        "g = GatherND(b, at) v = Softmax(g)",
        "g = GatherND(b, at) k = Shape(g) f = Cast<to = 1>(k) v = Div(g, f)",
        "g = GatherND(b, at) first = Slice(g, start, one) v = Sub(g, first)",
        "all = Less(b, b) other = Not(all) z2 = NonZero(other) to = Transpose(z2) "
        "g = GatherND(b, to) k = Shape<end = 1>(at) v = Slice(g, start, k, start)",
    ],
)
def test_values_that_depend_on_their_neighbours_or_another_mask_are_left(tmp_path, values):
    result = repair(model(tmp_path, f"{ELEMENTS} {values} y = ScatterND(x, at, v)"))
    assert (result.failure.problems[0].op, result.findings) == ("NonZero", [])
