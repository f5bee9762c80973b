import contextlib

import numpy as np
import psutil
import pytest

from enginesmith.doctor.proofs import reference
from enginesmith.doctor.proofs.reference import Exhausted, FixedBatch, Reference, TimedOut
from tests.support.builds import save_graph

FILL = "(int64[1] size) => (float[1] y) { big = ConstantOfShape(size) y = ReduceSum(big) }"
LOOP = """(int64 steps) => (float y) <float start = {0}, bool go = {1}> {
    y = Loop<body = body (int64 i, bool c, float a) => (bool d, float b) {
        d = Identity(c)
        b = Cos(a)
    }>(steps, go, start)
}"""


@pytest.fixture
def runner():
    with contextlib.closing(Reference()) as opened:
        yield opened


def test_a_run_past_the_memory_cap_fails_alone(tmp_path, runner, monkeypatch):
    monkeypatch.setattr(reference, "RUN_BYTES", 2**30)
    model = save_graph(tmp_path, FILL)
    with pytest.raises(Exhausted, match="memory"):
        runner.run(model, {"size": np.array([2**29])})
    assert runner.run(model, {"size": np.array([4])})["y"] == [0]


def test_a_hang_is_stopped(tmp_path, runner, monkeypatch):
    model = save_graph(tmp_path, LOOP)
    runner.load(model)
    with monkeypatch.context() as patch:
        patch.setattr(reference, "RUN_SECONDS", 0.3)
        with pytest.raises(TimedOut):
            runner.run(model, {"steps": np.array(2**60)})
    assert runner.run(model, {"steps": np.array(1)})["y"] == 1


def test_a_crash_costs_one_run(tmp_path):
    model, others = save_graph(tmp_path, FILL), set(psutil.Process().children())
    with contextlib.closing(Reference()) as runner:
        runner.load(model)
        (child,) = set(psutil.Process().children()) - others
        child.kill()
        with pytest.raises(Exhausted, match="SIGKILL"):
            runner.run(model, {"size": np.array([4])})
        assert runner.run(model, {"size": np.array([4])})["y"] == [0]


def test_a_fixed_batch_runs_a_few_rows_at_a_time(tmp_path, runner):
    model = save_graph(tmp_path, "(float[2] x) => (float[2] y) { y = Neg(x) }")
    x = np.arange(5, dtype=np.float32)
    np.testing.assert_array_equal(runner.run(model, {"x": x}, FixedBatch(2, ["x"]))["y"], -x)
