"""The readers of tensors take what the type holds, and refuse all else."""

import io
import json

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from enginesmith.answering.tensor_input import from_json, from_npy
from enginesmith.answering.tensor_output import json_values, to_json
from enginesmith.api.codecs.json_body import read_json
from enginesmith.core.errors import InvalidInput
from enginesmith.core.tensor_bytes import to_bytes
from enginesmith.core.tensors import DTYPES, TensorSpec, is_float
from tests.support.service import npy

specs = st.sampled_from([TensorSpec("x", datatype, ()) for datatype in DTYPES])
leaves = st.one_of(
    st.integers(),
    st.floats(allow_nan=False, allow_infinity=False),
    st.sampled_from([None, True, "NaN", "[", 2**63, 10**400]),
)
values = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["shape", "data"]), inner)
    ),
)


def outcome(read, *arguments):
    try:
        array = read(*arguments)
    except InvalidInput as error:
        return error.code
    return array.dtype, array.shape, to_bytes(array)


def through_text(value, spec, fast):
    return from_json(read_json(json.dumps({"x": value}).encode() + b" " * 20_000, fast)["x"], spec)


def suits(leaf, spec):
    """Whether the type holds that JSON value, by rules of the test's own."""
    if spec.datatype == "BYTES" or isinstance(leaf, str):
        is_text = spec.datatype == "BYTES" and isinstance(leaf, str)
        return is_text or (leaf == "NaN" and is_float(spec.dtype))
    if spec.datatype == "BOOL":
        return leaf in (0, 1)
    if type(leaf) not in (int, float):
        return False
    if is_float(spec.dtype):
        with np.errstate(over="ignore"):
            return abs(leaf) < 2**1024 and bool(np.isfinite(np.float64(leaf).astype(spec.dtype)))
    limits = np.iinfo(spec.dtype)
    is_exact = isinstance(leaf, int) or (leaf.is_integer() and abs(leaf) < 2**53)
    return is_exact and limits.min <= leaf <= limits.max


@settings(max_examples=500)
@given(leaves | st.integers(-300, 300), st.lists(st.integers(1, 3), max_size=3), specs)
def test_a_value_is_read_if_its_type_holds_it_and_refused_if_not(leaf, shape, spec):
    result = outcome(through_text, np.full(shape, leaf, object).tolist(), spec, False)
    if suits(leaf, spec):
        expected = np.full(shape, float(leaf) if is_float(spec.dtype) else leaf, spec.dtype)
        assert result == (spec.dtype, tuple(shape), to_bytes(expected))
    else:
        assert result in ("wrong_type", "value_out_of_range")


@given(values, specs)
@example([[1, 2], [3, 4]], TensorSpec("x", "INT8", ()))
def test_any_json_is_read_with_all_its_values_or_refused_for_a_cause(value, spec):
    result = outcome(through_text, value, spec, False)
    plain = np.array(value, object)
    if all(type(leaf) is int and suits(leaf, spec) for leaf in plain.flat):
        assert result[:2] == (spec.dtype, plain.shape)
    elif not isinstance(value, dict) and not all(suits(leaf, spec) for leaf in plain.flat):
        assert result in ("wrong_type", "value_out_of_range", "ragged_input")


@settings(max_examples=300)
@given(
    st.sampled_from([1, 0.5]), st.integers(0, 2), st.integers(0, 299), values, specs, st.booleans()
)
def test_the_fast_reader_agrees_with_the_plain_one(fill, row, column, stray, spec, as_row):
    value = [[fill] * 300 for _ in range(3)]
    if as_row:
        value[row] = stray
    else:
        value[row][column] = stray
    fast, plain = (outcome(through_text, value, spec, way) for way in (True, False))
    assert fast == plain or (isinstance(fast, str) and isinstance(plain, str))
    if not as_row and suits(fill, spec) and type(stray) is type(fill) and suits(stray, spec):
        assert fast[:2] == (spec.dtype, (3, 300))


@pytest.mark.parametrize("fast", [True, False])
def test_large_integers_keep_every_digit_or_are_refused(fast):
    spec, large = TensorSpec("x", "INT64", ()), [2**62 + 1] * 300
    assert through_text([1, *large], spec, fast)[-1] == 2**62 + 1
    assert outcome(through_text, [1.0, *large], spec, fast) == "value_out_of_range"


@given(specs.filter(lambda spec: spec.datatype not in ("BF16", "BYTES")), st.data())
def test_every_array_survives_json_and_npy(spec, data):
    shape = data.draw(arrays.array_shapes(min_dims=0, max_dims=3, max_side=3))
    array = data.draw(arrays.arrays(spec.dtype, shape))
    for copy in (
        from_json(read_json(to_json(json_values(array))), spec),
        from_npy(npy(array), spec),
    ):
        np.testing.assert_array_equal(copy, array, strict=True)


@given(st.integers(0, 140), st.binary(max_size=6), st.integers(0, 6))
@example(0, b"", 0)
@example(130, b"\1", 1)
@example(130, b"", 1)
def test_a_damaged_npy_is_read_as_numpy_reads_it_or_refused(position, garbage, replaced):
    whole = npy(np.ones((2, 2), np.float32))
    data = whole[:position] + garbage + whole[position + replaced :]
    result = outcome(from_npy, data, TensorSpec("x", "FP32", ()))
    if data[:-16] == whole[:-16]:
        assert result == (np.float32, (2, 2), data[-16:])
    elif data.startswith(whole[:128]):
        assert result == "invalid_npy"
    elif not isinstance(result, str):
        assert result[2] == np.load(io.BytesIO(data)).astype(np.float32).tobytes()
