"""An input whose values set a length gives an engine with no such size in it, or a refusal."""

import numpy as np
import pytest

from enginesmith.doctor.diagnosis.input_uses import decides_amount_of_work
from enginesmith.doctor.graph.outline import Outline
from tests.support.builds import build, built, finding, needs_rtx, normal, save_graph, save_sample
from tests.support.reference import Reference

pytestmark = needs_rtx
INPUTS = """(float[n, t] sound, int64[n] valid) => (float[n, f] y)
    <int64 zero = {0}, int64 one = {1},
    int64 two = {2}, int64[1] start = {0}, int64[1] along = {1}, int64[1] by = {2},
    int64[1] end = {99999999}>"""


@pytest.mark.parametrize("is_sampled", [False, True])
def test_the_longest_length_is_read_from_the_padded_shape(tmp_path, is_sampled):
    text = f"""{INPUTS} {{
        frames = Slice(sound, start, end, along, by)
        more = Add(valid, one) halved = Div(more, two) longest = ReduceMax<keepdims = 0>(halved)
        places = Range(zero, longest, one) column = Unsqueeze(halved, along)
        inside = Less(places, column) mask = Cast<to = 1>(inside) y = Mul(frames, mask)
    }}"""
    model, inputs = save_graph(tmp_path, text), {"sound": normal(2, 11), "valid": np.array([5, 11])}
    sample = save_sample(tmp_path, **inputs) if is_sampled else None
    result = built(tmp_path, model, "tensorrt", sample=sample)
    assert finding(result, "length_from_shape").input == "valid"
    assert not decides_amount_of_work(Outline(result.onnx), "valid")
    assert result.signature.profiles[0].holds({"sound": (8, 4000), "valid": (8,)})
    np.testing.assert_array_equal(
        Reference(result.onnx)(inputs)["y"], Reference(model)(inputs)["y"]
    )


@pytest.mark.parametrize("reduction", ["ReduceMax", "ReduceSum"])
def test_a_size_that_only_the_values_give_is_refused(tmp_path, reduction):
    text = f"{INPUTS} {{ stop = {reduction}(valid) y = Slice(sound, start, stop, along) }}"
    result = build(tmp_path, save_graph(tmp_path, text), "tensorrt")
    assert "'valid'" in result.error
    assert "fallback=true" in result.error
