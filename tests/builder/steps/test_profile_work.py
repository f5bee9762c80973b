"""The search for sizes is bounded by the graph's work, and no trial runs away."""

import pytest

from enginesmith.doctor.profiles import prober, work
from tests.support.builds import Recorder, built, finding, needs_rtx, normal, save_graph


def test_a_range_ends_where_the_graph_shows_too_much_work(tmp_path, monkeypatch):
    """With these weights, 1,280 pixels are 6e9 multiply-adds, and 640 are a quarter of that."""
    monkeypatch.setattr(prober, "TRIAL_WORK", 2 * 10**9)
    monkeypatch.setattr(prober, "SLOW_SECONDS", 0)
    text = "(float[1, 3, h, w] x) => (y) { f = Conv(x, k) y = GlobalAveragePool(f) }"
    log = Recorder()
    result = built(tmp_path, save_graph(tmp_path, text, k=normal(8, 3, 12, 12)), reporter=log)
    message = finding(result, "default_profile").message
    assert message.count("(run up to 640)") == 2
    assert "too much work" in message
    assert not any("1280, 1280" in line for line in log.lines)


@pytest.mark.parametrize(
    ("row", "steps", "most"),
    [
        ("64", "y = Relu(x)", 2048),
        ("1000", "y = Relu(x)", 128),  # Its bytes.
        ("64", "h = MatMul(x, wide) y = ArgMax<axis = 1>(h)", 256),  # Its work.
        ("64", "at = NonZero(x) y = Shape(at)", 32),  # The graph does not show its work.
        ("1, 8, 8", "y = Relu(x)", 32),
    ],
)
def test_small_rows_get_a_larger_batch(tmp_path, row, steps, most):
    model = save_graph(tmp_path, f"(float[n, {row}] x) => (y) {{ {steps} }}", wide=normal(64, 4096))
    bounds = built(tmp_path, model).signature.profiles[0].inputs["x"]
    assert (bounds.min[0], bounds.opt[0], bounds.max[0]) == (1, 8, most)


@needs_rtx
def test_a_fallback_does_not_try_the_same_sizes_again(tmp_path, monkeypatch):
    monkeypatch.setattr(prober, "SLOW_SECONDS", 0)
    model, log = save_graph(tmp_path, "(float[n, s, 2, 2] x) => (y) { y = Det(x) }"), Recorder()
    result = built(tmp_path, model, "tensorrt", fallback=True, reporter=log)
    assert result.verification.passed
    trials = [line.partition(" took")[0] for line in log.lines if " took " in line]
    assert len(trials) == len(set(trials)) > 0


def looping(folder, count):
    text = f"""(float[1, 4] x, float[1] speed) => (y) <float one = {{1}}, float big = {{1e12}}> {{
        {count} whole = Cast<to = 7>(count) steps = Squeeze(whole)
        y = Loop<body = b (int64 i, bool go, float[1, 4] v) => (bool on, float[1, 4] u) {{
            on = Identity(go) u = Tanh(v) }}>(steps, "", x)
    }}"""
    return save_graph(folder, text)


def test_a_float_that_sets_a_length_is_tried_near_one(tmp_path):
    model = looping(tmp_path, "slow = Sub(one, speed) over = Relu(slow) count = Mul(over, big)")
    result = built(tmp_path, model)
    assert result.verification.passed
    assert result.recipe["style"] == "wide"


def test_a_run_that_runs_away_is_stopped_and_plainer_values_are_tried(tmp_path, monkeypatch):
    monkeypatch.setattr(work, "_RUNAWAY_SECONDS", 0.3)
    model = looping(tmp_path, "off = Sub(one, speed) far = Abs(off) count = Mul(far, big)")
    result = built(tmp_path, model)
    assert result.verification.passed
    assert result.recipe["style"] == "ones"
