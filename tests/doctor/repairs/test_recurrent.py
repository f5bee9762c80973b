"""Recurrent layers on which the compiler would hang."""

import pytest

from enginesmith.doctor.diagnosis.pitfalls import preventive_steps
from enginesmith.doctor.graph.outline import Outline
from enginesmith.doctor.repairs import apply_proved, replay
from tests.doctor.repairs.graphs import build, difference, random_inputs, run, write

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
OVER_ALL_STEPS = "y = ReduceMax<axes = [0], keepdims = 0>(a)"


def layer(folder, op, units, body, inputs="float[s,1,4] x", ways=1, opset=14, seed=0):
    rows = GATES[op] * units
    weights = {"w": (ways, rows, 4), "r": (ways, rows, units), "b": (ways, 2 * rows)}
    weights |= {"first": (ways, 1, units), "peep": (ways, 3 * units)}
    text = f"({inputs}) => (float[{ways},1,{units}] y) {{ {body} }}"
    return write(folder, text, opset, f"model{seed}.onnx", seed, **weights)


def prevented(path, reason=None):
    return apply_proved(path, preventive_steps(Outline(path), True), lambda *_: reason, path.parent)


def assert_equal(rewritten, original):
    inputs = random_inputs(original)
    assert difference(run(rewritten, inputs), run(original, inputs), 1e-6) is None


@pytest.mark.parametrize(
    ("op", "units", "ways", "opset", "body"),
    [
        ("LSTM", 3, 1, 9, "a, y = LSTM<hidden_size = 3>(x, w, r)"),
        ("LSTM", 6, 1, 14, "a, h, y = LSTM<hidden_size = 6>(x, w, r, b, , first, first)"),
        ("LSTM", 4, 1, 14, "a, y = LSTM<hidden_size = 4>(x, w, r, b, , , , peep) dead = Relu(a)"),
        ("LSTM", 5, 2, 14, 'a, y = LSTM<hidden_size = 5, direction = "bidirectional">(x, w, r, b)'),
        ("GRU", 2, 1, 11, "a, y = GRU<hidden_size = 2>(x, w, r, b, , first)"),
        ("GRU", 6, 1, 14, "a, y = GRU<hidden_size = 6, linear_before_reset = 1>(x, w, r, b)"),
        ("GRU", 3, 1, 14, "a = GRU<hidden_size = 3>(x, w, r) " + OVER_ALL_STEPS),
        ("RNN", 6, 1, 14, 'a, y = RNN<hidden_size = 6, activations = ["Relu"]>(x, w, r, b)'),
    ],
)
def test_a_tiny_layer_is_widened_and_builds(tmp_path, op, units, ways, opset, body):
    path = layer(tmp_path, op, units, body, ways=ways, opset=opset)
    result = prevented(path)
    assert [(one.code, one.op) for one in result.findings] == [("recurrence_widened", op)]
    assert_equal(result.model, path)
    assert build(result.model) is None
    retrained = layer(tmp_path, op, units, body, ways=ways, opset=opset, seed=1)
    assert_equal(replay(retrained, result.steps, tmp_path), retrained)


@pytest.mark.parametrize(
    ("units", "inputs", "body"),
    [
        (7, "float[s,1,4] x", "a, y = GRU<hidden_size = 7>(x, w, r)"),
        (3, "float[1,1,4] x", "a, y = GRU<hidden_size = 3>(x, w, r)"),
    ],
)
def test_a_layer_that_compiles_is_left_alone(tmp_path, units, inputs, body):
    path = layer(tmp_path, "GRU", units, body, inputs)
    assert prevented(path).findings == []
    assert build(path) is None


def test_an_unproven_rewrite_is_dropped(tmp_path):
    path = layer(tmp_path, "GRU", 3, "a, y = GRU<hidden_size = 3>(x, w, r)")
    result = prevented(path, "they differ.")
    assert (result.model, result.steps) == (path, [])
    assert [one.code for one in result.findings] == ["repair_unproven"]
