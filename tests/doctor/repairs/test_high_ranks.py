"""Tensors of more than 8 axes, between a reshape that splits and one that joins."""

import pytest

from tests.doctor.repairs.graphs import repaired_by, write

NINE = [0, 2, 3, 2, 1, 2, 2, -1, 2]
BODIES = {
    "patches": "h = Transpose<perm = [0, 3, 6, 4, 7, 2, 1, 5, 8]>(r)",
    "pixel_shuffle": "h = Transpose<perm = [0, 1, 2, 5, 6, 3, 4, 7, 8]>(r)",
    "broadcast": "m = Mul(r, weights) a = Add(m, half) t = Relu(a) h = Sub(t, r)",
    "reduced": "m = ReduceMax(r, axes) s = Sub(r, m) h = ReduceSum<keepdims = 0>(s, axes)",
    "repeated": "u = Unsqueeze(r, axes) h = Expand(u, twice)",
    "squeezed": "m = ReduceMean(r, axes) h = Squeeze(m, axes)",
    "own_shape": "size = Shape(r) e = Exp(x) back = Reshape(e, size) h = Add(back, r)",
}


@pytest.mark.parametrize("name", BODIES)
def test_axes_are_merged(tmp_path, name):
    text = f"""(float[n,288] x) => (float[n,k] y) <float half = {{0.5}}, int64[2] axes = {{2, -2}},
        int64[2] rows = {{0, -1}}> {{ r = Reshape(x, nine) {BODIES[name]} y = Reshape(h, rows) }}"""
    twice = [1, 1, 2, *[1] * 8]
    path = write(tmp_path, text, nine=NINE, twice=twice, weights=(1, 2, 3, 1, 1, 1, 1, 3, 2))
    assert repaired_by(path) == ["axes_merged"]


def test_sizes_computed_from_the_input(tmp_path):
    text = """(float[n,s,32] x) => (float[n,k] y) <int64[2] rows = {0, -1}> {
        lead = Shape<end = 2>(x) nine = Concat<axis = 0>(lead, rest) r = Reshape(x, nine)
        h = Transpose<perm = [0, 8, 6, 4, 2, 1, 3, 5, 7]>(r) y = Reshape(h, rows) }"""
    assert repaired_by(write(tmp_path, text, rest=[2, 1, 2, 2, 1, 2, 2])) == ["axes_merged"]
