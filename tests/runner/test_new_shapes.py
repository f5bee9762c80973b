"""A runtime that is wrong at some shapes still gives right answers, at other batch sizes."""

from dataclasses import replace

import numpy as np
import pytest

from enginesmith.verification.cases import Case, write_cases
from enginesmith.verification.comparison import Comparer, Rule
from tests.runner.stand_in import Runner, StandInEngine, signature

pytestmark = pytest.mark.usefixtures("fake_graphs")


def runner_with(tmp_path, *wrong_shapes, described=None, kind="close"):
    x, path = np.arange(12, dtype=np.float32).reshape(3, 4), tmp_path / "reference"
    write_cases(path, [Case({"x": x}, {"y": 2 * x})], Comparer({"y": Rule(kind)}, 0.01, [{"y": x}]))
    return Runner(StandInEngine(wrong_shapes=wrong_shapes), described, reference=path)


@pytest.mark.parametrize("wrong", [(1, 10), (2, 10), (4, 10), (12, 10)])
def test_every_row_is_right_whichever_batch_size_is_wrong(tmp_path, wrong):
    runner = runner_with(tmp_path, wrong)
    for rows in np.random.default_rng(0).integers(1, 13, 40).tolist():
        values = np.arange(1, rows + 1)[:, None] * np.ones(10)
        runner.values(number := runner.send(values, width=10, rows=rows))
        answer = np.frombuffer(runner.answers[number].data[0], np.float32)
        np.testing.assert_array_equal(answer, 2 * values.ravel())
    runner.until(runner.scheduler.is_idle)
    assert wrong not in runner.warm_shapes()


@pytest.mark.parametrize("kind", ["close", "indices"])
def test_a_lone_row_on_the_profile_that_was_added_for_it_is_right(tmp_path, kind):
    described, (lone,) = signature(), signature(rows=(1, 1, 1)).profiles
    described = replace(described, profiles=[*described.profiles, replace(lone, added=True)])
    runner = runner_with(tmp_path, (1, 10), described=described, kind=kind)
    assert [runner.ask(value, width=10) for value in (1, 2, 3)] == [2, 4, 6]


def test_a_shape_is_checked_only_at_its_first_run(tmp_path):
    runner = runner_with(tmp_path, (32, 63))
    assert runner.ask(1, width=10, rows=2) == 2
    assert set(runner.engine.runs) == {("plain", (2, 10)), ("plain", (1, 10))}
    runner.engine.runs.clear()
    assert runner.ask(3, width=10, rows=2) == 6
    assert set(runner.engine.runs) == {("plain", (2, 10))}


def test_a_request_is_refused_if_no_two_batch_sizes_agree(tmp_path):
    runner = runner_with(tmp_path, (1, 10), (4, 10))
    number = runner.send(1, width=10, rows=4)
    runner.until(lambda: number in runner.answers)
    assert "none can be trusted" in repr(runner.answers[number])
