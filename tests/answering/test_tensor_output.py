"""Large arrays as JSON, in pieces."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from enginesmith.answering.tensor_output import json_pieces, json_tensor, json_values, to_json
from enginesmith.core.errors import TooLarge

SHAPES = [(), (20_000,), (3, 9_000), (9_000, 3), (2, 2, 8193), (9_000, 0), (0, 9_000), (1, 1, 1)]


@given(st.sampled_from(SHAPES), st.sampled_from("fed?q"), st.integers(0, 3))
def test_the_pieces_hold_the_same_values_as_the_whole(shape, dtype, seed):
    array = np.random.default_rng(seed).integers(0, 99, shape).astype(dtype)
    if seed and array.size and dtype in "fed":
        array.flat[-seed % array.size] = [np.nan, np.inf, -np.inf][seed - 1]
    pieces = json_pieces({"a": json_tensor(array), "text": "\0", "b": [json_tensor(array)]})
    whole = to_json({"a": json_values(array), "text": "\0", "b": [json_values(array)]})
    assert json.loads(b"".join(pieces)) == json.loads(whole)
    assert max(map(len, pieces)) < 2**17


@pytest.mark.parametrize("shape", [(2**27 + 1,), (2**30, 0)])
def test_too_many_values_are_refused_before_any_is_written(shape):
    with pytest.raises(TooLarge, match="binary"):
        json_pieces(json_tensor(np.broadcast_to(np.float32(0), shape)))
