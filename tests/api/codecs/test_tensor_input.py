"""The readers of tensors, against any input."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from enginesmith.api.codecs.json_body import read_json
from enginesmith.api.codecs.tensor_input import from_json, from_npy
from enginesmith.api.codecs.tensor_output import json_values, to_json
from enginesmith.core.errors import InvalidInput
from enginesmith.core.tensor_bytes import to_bytes
from enginesmith.core.tensors import DTYPES, TensorSpec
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


@given(values, specs)
def test_any_json_gives_the_models_type_or_a_refusal(value, spec):
    result = outcome(through_text, value, spec, False)
    assert isinstance(result, str) or result[0] == spec.dtype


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


@given(st.integers(0, 140), st.binary(max_size=6), st.integers(0, 6), specs)
def test_a_damaged_npy_is_read_or_refused(position, garbage, replaced, spec):
    data = bytearray(npy(np.ones((2, 2), np.float32)))
    data[position : position + replaced] = garbage
    result = outcome(from_npy, data, spec)
    assert isinstance(result, str) or result[0] == spec.dtype
