"""Shifts and masks, compared bit for bit over each type's whole range."""

import numpy as np
import pytest

from tests.doctor.repairs.graphs import repair, run, write


def assert_exact(folder, dtype, body, opset=18, **weights):
    path = write(folder, f"({dtype}[n,64] x) => ({dtype}[n,64] y) {{ {body} }}", opset, **weights)
    result = repair(path)
    assert (result.failure, [one.code for one in result.findings]) == (None, ["bits_as_arithmetic"])
    limits = np.iinfo(dtype)
    x = np.random.default_rng(0).integers(limits.min, limits.max, (8, 64), dtype, endpoint=True)
    x[:3] = np.array([limits.min, limits.max, 0], dtype)[:, None]
    [actual], [expected] = run(result.model, {"x": x}), run(path, {"x": x})
    np.testing.assert_array_equal(actual.astype(dtype), expected)


@pytest.mark.parametrize("direction", ["LEFT", "RIGHT"])
@pytest.mark.parametrize("dtype", ["uint8", "uint32", "uint64"])
def test_every_shift(tmp_path, dtype, direction):
    bits = (np.arange(64) % np.iinfo(dtype).bits).astype(dtype)
    assert_exact(tmp_path, dtype, f'y = BitShift<direction = "{direction}">(x, k)', 11, k=bits)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32", "uint32", "int64", "uint64"])
def test_any_masks(tmp_path, dtype):
    limits = np.iinfo(dtype)
    masks = np.array([0, 15, 0x55, 0x70, limits.max, limits.min, limits.max - 2, 1] * 8, dtype)
    body = "a = BitwiseXor(k, x) n = BitwiseNot(a) o = BitwiseOr(n, j) y = BitwiseAnd(o, i)"
    weights = {"k": masks, "j": np.array(0x12, dtype), "i": ~np.roll(masks, 3)}
    assert_exact(tmp_path, dtype, body, **weights)


def test_a_signed_shift_as_pytorch_exports_it(tmp_path):
    body = """negative = Less(x, zero) u = Cast<to = 13>(x) k = Cast<to = 13>(four)
        s = BitShift<direction = "RIGHT">(u, k) f = BitwiseOr(s, top) a = Cast<to = 7>(f)
        b = Cast<to = 7>(s) y = Where(negative, a, b)"""
    assert_exact(tmp_path, "int64", body, zero=0, four=4, top=np.uint64(0xF << 60))


def test_two_variables_keep_their_failure(tmp_path):
    text = "(int32[4] x, int32[4] z) => (int32[4] y) { y = BitwiseAnd(x, z) }"
    result = repair(write(tmp_path, text))
    assert (result.failure.problems[0].op, result.findings) == ("BitwiseAnd", [])
