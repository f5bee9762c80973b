"""Searches along an early axis. TensorRT-RTX 1.7 builds them, so no failure starts the repair."""

import pytest

from enginesmith.doctor.repairs import replay
from tests.doctor.repairs.graphs import build, difference, random_inputs, run, write


@pytest.mark.parametrize(
    ("op", "outputs", "step"),
    [
        ("ArgMin", "int64[] y", "y = ArgMin<keepdims = 0>(x)"),
        ("ArgMax", "int64[] y", "y = ArgMax<axis = -5>(x)"),
        ("Hardmax", "float[] y", "y = Hardmax<axis = 1>(x)"),
        (
            "TopK",
            "float[] y, int64[] at",
            "k = Constant<value_ints = [2]>() y, at = TopK<axis = 1>(x, k)",
        ),
    ],
)
def test_the_axis_is_moved_last_and_back(tmp_path, op, outputs, step):
    path = write(tmp_path, f"(float[n,3,2,4,5,6] x) => ({outputs}) {{ {step} }}")
    moved = replay(path, [f"axis_moved_last {op}"], tmp_path)
    inputs = random_inputs(path)
    assert moved != path
    assert difference(run(moved, inputs), run(path, inputs)) is None
    assert build(moved) is None
