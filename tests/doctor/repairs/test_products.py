"""Products that keep fp32's precision on a GPU, whose rounding is emulated here."""

import numpy as np
import pytest

from enginesmith.doctor.proofs.rounding import with_rounded_products
from enginesmith.doctor.repairs import replay
from tests.doctor.repairs.graphs import build, difference, run, write
from tests.support.builds import normal

PICTURE = (2, 4, 6, 6)


@pytest.mark.parametrize(
    ("step", "x", "w", "size"),
    [
        ("Conv<pads = [1, 1, 1, 1], group = 2>(x, w, b)", PICTURE, (4, 2, 3, 3), 1),
        ("Conv<strides = [2, 2]>(x, w, b)", PICTURE, (4, 4, 3, 3), 1),
        ("ConvTranspose(x, w)", PICTURE, (4, 3, 2, 2), 1),
        ("Gemm<transB = 1, alpha = 2.0, beta = 3.0>(x, w, b)", (3, 16), (4, 16), 1),
        ("MatMul(x, w)", (3, 16), (16, 4), 1),
        ("MatMul(x, w)", (3, 16), (16, 4), 1e-3),
        ('Einsum<equation = "ij,kj->ik">(x, w)', (3, 16), (4, 16), 1),
    ],
)
def test_split_products_lose_almost_nothing_to_tf32(tmp_path, step, x, w, size):
    inputs = f"float{list(x)} x, float{list(w)} w, float[4] b"
    path = write(tmp_path, f"({inputs}) => (float[] y) {{ y = {step} }}")
    feed = {"x": normal(*x) * np.float32(size), "w": normal(*w), "b": normal(4)}
    split, right = replay(path, ["products_split"], tmp_path), run(path, feed)

    def error_on_a_gpu(graph):
        rounded = with_rounded_products(graph, tmp_path / "rounded.onnx", is_half=False)
        return np.abs(run(rounded, feed)[0] - right[0]).max()

    assert difference(run(split, feed), right) is None
    assert error_on_a_gpu(split) < error_on_a_gpu(path) / 100
    assert build(split) is None


def test_very_large_and_small_values_stay_right(tmp_path):
    path = write(tmp_path, "(float[3,8] x, float[8,2] w) => (float[] y) { y = MatMul(x, w) }")
    feed = {"x": normal(3, 8) * np.float32(1e9), "w": normal(8, 2) * np.float32(1e-12)}
    split = replay(path, ["products_split"], tmp_path)
    np.testing.assert_allclose(run(split, feed)[0], run(path, feed)[0], rtol=1e-4)
