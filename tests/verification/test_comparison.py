import numpy as np
import pytest

from enginesmith.doctor.graph.outline import Outline
from enginesmith.doctor.proofs.tolerances import output_rules
from enginesmith.verification.comparison import Comparer, Pair, Rule
from tests.support.pipeline import save_graph

NAN, INF = np.nan, np.inf


def compare(want, have, rule=None, **more):
    expected = {"y": np.array(want), **more}
    comparer = Comparer({"y": rule or Rule()}, 0.01, [expected])
    return comparer.compare("y", [Pair(expected, {"y": np.array(have)})])


@pytest.mark.parametrize(
    ("want", "have", "same"),
    [
        ([100.0, 0.0], [100.0, 0.9], True),
        ([100.0, 0.0], [100.0, 1.1], False),
        ([NAN, INF, 1.0], [NAN, INF, 1.0], True),
        ([1.0], [NAN], False),
        ([NAN], [1.0], False),
        ([INF], [-INF], False),
        ([-3e38, 1.0], [-3e38, 2.0], False),
        ([1.0], [[1.0]], False),
        ([], [], True),
    ],
)
def test_floats_are_judged_against_the_outputs_scale(want, have, same):
    found = compare(want, have)
    assert (found.flaw is None) == same
    assert all(number is None or np.isfinite(number) for number in (found.max_abs, found.relative))


def test_large_integers_are_compared_exactly():
    assert compare([2**60], [2**60 + 1], Rule("exact")).flaw


def test_indices_may_differ_only_on_near_ties():
    rule, scores = Rule("indices", "scores", 1), np.array([[5.0, 4.99, 1.0]])
    assert compare([0], [1], rule, scores=scores).flaw is None
    assert compare([0], [2], rule, scores=scores).flaw
    assert compare([0], [3], rule, scores=scores).flaw


def test_a_jumpy_output_may_differ_in_few_places():
    want = np.zeros(100, bool)
    assert compare(want, np.arange(100) < 2, Rule("jumpy")).flaw is None
    assert compare(want, np.arange(100) < 20, Rule("jumpy")).flaw


def test_rules_follow_how_each_output_is_made(tmp_path):
    text = """(float[n, 4] x, int64[n] ids)
        => (float[n, 4] plain, int32[n] best, int64[n] twice, bool[n, 4] over, float[n, 4] noisy) {
        plain = Relu(x)
        top = ArgMax<axis = 1, keepdims = 0>(plain)
        best = Cast<to = 6>(top)
        twice = Add(ids, ids)
        over = Greater(plain, x)
        noisy = RandomNormalLike(x)
    }"""
    assert output_rules(Outline(save_graph(tmp_path, text))) == {
        "plain": Rule("close"),
        "best": Rule("indices", "plain", 1),
        "twice": Rule("exact"),
        "over": Rule("jumpy"),
        "noisy": Rule("random"),
    }
