"""The search for sizes is bounded by the graph's work, and no trial runs away."""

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
