"""Weights that ONNX Runtime has quantized in blocks."""

import numpy as np
import pytest

from tests.doctor.repairs.graphs import repaired_by, write
from tests.support.builds import built, finding, needs_rtx

RANDOM = np.random.default_rng(0)


def packed(*shape):
    return RANDOM.integers(0, 256, shape, np.uint8)


def product(folder, bits, operands, more="", **weights):
    """Its 80 columns end in the middle of the third block."""
    text = f"""(float[n,s,80] x) => (float[n,s,6] y) {{ y = com.microsoft.MatMulNBits
        <K = 80, N = 6, bits = {bits}, block_size = 32{more}>(x, w, scales{operands}) }}"""
    scales = RANDOM.uniform(0.5, 1, 18).astype(np.float32) / 2**bits
    return write(folder, text, w=packed(6, 3, 4 * bits), scales=scales, **weights)


@pytest.mark.parametrize(
    ("bits", "operands", "weights"),
    [
        (4, ", zeros", {"zeros": packed(12)}),
        (4, ", zeros, , bias", {"zeros": (18,), "bias": (6,)}),
        (4, ", , groups", {"groups": RANDOM.permutation(96).astype(np.int32) // 32}),
        (8, "", {}),
    ],
    ids=["packed zero points", "float zero points and a bias", "reordered", "8 bits"],
)
def test_a_product(tmp_path, bits, operands, weights):
    assert repaired_by(product(tmp_path, bits, operands, **weights)) == ["weights_dequantized"]


def test_onnx_runtime_may_round_the_input_to_int8_if_the_file_asks(tmp_path):
    rounding, exact = (
        built(tmp_path, product(tmp_path, 4, "", more), dims="n=1:2:4,s=1:2:4").verification
        for more in (", accuracy_level = 4", "")
    )
    assert (rounding.tolerance, exact.tolerance) == (0.2, 0.001)


@needs_rtx
def test_the_proof_does_not_round_the_input_to_int8(tmp_path):
    path = product(tmp_path, 4, "", ", accuracy_level = 4")
    result = built(tmp_path, path, "tensorrt", dims="n=1:2:4,s=1:2:4")
    assert finding(result, "weights_dequantized").repaired


@pytest.mark.parametrize(
    "table", [packed(4, 32), (packed(4, 64) % 16 - 8.0).astype("int4")], ids=["bytes", "int4"]
)
def test_an_embedding(tmp_path, table):
    text = """(int64[n,s] ids) => (float[n,s,64] y) {
        y = com.microsoft.GatherBlockQuantized<block_size = 32>(table, ids, scales) }"""
    path = write(tmp_path, text, 21, table=table, scales=(4, 2))
    assert repaired_by(path) == ["weights_dequantized"]
