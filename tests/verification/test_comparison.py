import numpy as np
import pytest

from enginesmith.doctor.graph.outline import Outline
from enginesmith.doctor.proofs.tolerances import output_rules
from enginesmith.verification.comparison import Comparer, Pair, Rule
from tests.support.builds import save_graph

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


@pytest.mark.parametrize("kind", ["jumpy", "detections"])
@pytest.mark.parametrize("value", [NAN, INF])
def test_one_overflow_is_no_near_tie(kind, value):
    want = np.arange(100.0)
    assert "NaN, infinite" in compare(want, [value, *want[1:]], Rule(kind)).flaw
    assert compare([*want, value], [value, *want[1:], value], Rule(kind)).flaw is None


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


def test_a_map_that_finds_nothing_is_judged_as_probabilities():
    nothing = [1e-6, 3e-5, 0.0]
    assert compare(nothing, [0.002, 0.0, 0.0], Rule("sigmoid")).flaw is None
    assert compare(nothing, [0.2, 0.0, 0.0], Rule("sigmoid")).flaw


def test_a_probability_may_move_as_far_as_its_logit_lets_it():
    assert compare([1e-7, 0.5], [1e-7, 0.53], Rule("sigmoid")).flaw is None
    assert compare([1e-7, 0.5], [0.03, 0.5], Rule("sigmoid")).flaw
    assert compare([0.4, 0.5], [0.4, 0.53], Rule("sigmoid")).flaw


@pytest.mark.parametrize(("error", "same"), [(0.1, True), (0.2, False)])
def test_an_unstable_reference_allows_about_that_much_and_no_more(error, same):
    expected, rounded = {"y": np.array([1.0, 0.0])}, {"y": np.array([1.0, 0.05])}
    comparer = Comparer({"y": Rule()}, 0.01, [expected])
    pair = Pair(expected, {"y": np.array([1.0, error])}, comparer.instability(expected, rounded))
    assert (comparer.first_flaw([pair]) is None) == same


@pytest.mark.parametrize(
    ("change", "same"),
    [
        (lambda found: {name: array[::-1] for name, array in found.items()}, True),
        (lambda found: {name: array[:-1] for name, array in found.items()}, True),
        (lambda found: {name: array[:30] for name, array in found.items()}, False),
        (lambda found: found | {"boxes": found["boxes"] + 20}, False),
        (lambda found: found | {"labels": found["labels"][::-1]}, False),
    ],
    ids=["another order", "one at the threshold", "half lost", "boxes moved", "labels mixed up"],
)
def test_detections_are_compared_as_sets(change, same):
    random = np.random.default_rng(0)
    found = {"boxes": random.uniform(0, 320, (60, 4)), "labels": random.integers(0, 80, 60)}
    comparer = Comparer(dict.fromkeys(found, Rule("detections")), 0.01, [found])
    assert (comparer.first_flaw([Pair(found, change(found))]) is None) == same


@pytest.mark.parametrize("value", [INF, -INF, NAN])
@pytest.mark.parametrize("other", [INF, -INF, NAN, 5.0])
def test_a_box_that_is_not_finite_matches_only_its_like(value, other):
    want, have = [[1, 2, 3, value], [4, 5, 6, 7.0]], [[4, 5, 6, 7.0], [1, 2, 3, other]]
    assert (compare(want, have, Rule("detections")).flaw is None) == (str(value) == str(other))


def test_a_random_output_may_have_any_length_but_no_nan():
    assert compare([0.1, 0.2], [0.5, 0.6, 0.7], Rule("random")).flaw is None
    assert compare([0.1, 0.2], [NAN], Rule("random")).flaw


@pytest.mark.parametrize(
    ("count", "error", "same"), [(10, 0.25, True), (11, 0.25, False), (1, 0.9, False)]
)
def test_a_large_unstable_output_may_have_a_few_mild_outliers(count, error, same):
    expected = {"y": np.ones(100_000)}
    actual = {"y": expected["y"] - error * (np.arange(100_000) < count)}
    pair = Pair(expected, actual, {"y": 0.05})
    assert (Comparer({"y": Rule()}, 0.01, [expected]).first_flaw([pair]) is None) == same


def test_strings_must_be_equal():
    expected = {"y": np.array(["1", "cat"], object)}
    comparer = Comparer({"y": Rule("exact")}, 0.1, [expected])
    assert comparer.first_flaw([Pair(expected, {"y": np.array(["1", "cat"], object)})]) is None
    wrong = {"y": np.array(["1.0", "cat"], object)}
    assert "1 of 2 values" in comparer.first_flaw([Pair(expected, wrong)])


@pytest.mark.parametrize("fill", [-1e4, -1e9])
def test_a_masks_fill_hides_no_error_beside_it(fill):
    assert compare([3.0, 1.0, fill, fill], [3.0, 1.02, fill * 1.001, fill]).flaw is None
    assert compare([3.0, 1.0, fill, fill], [1.0, 3.0, fill, fill]).flaw
    assert compare([3.0, 1.0, fill, fill], [3.0, 1.0, 0.0, fill]).flaw
    assert compare([3.0, fill, 3 * fill], [9.0, fill, 3 * fill]).flaw is None


@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize(("error", "same"), [(0.005, True), (0.02, True), (0.3, False)])
def test_scores_beside_boxes_are_judged_as_probabilities(tmp_path, axis, error, same):
    text = f"""(float[n, a, b] x) => (float[n, c, d] y) <float side = {{640}}> {{
        boxes = Mul(x, side) scores = Sigmoid(x) y = Concat<axis = {axis}>(boxes, scores)
    }}"""
    boxes = np.random.default_rng(0).uniform(0, 640, (1, 20, 20))
    boxes[0, 0, 0] = 0.5

    def found(box_error, score_error):
        return {"y": np.concatenate([boxes + box_error, boxes * 0 + score_error], axis)}

    comparer = Comparer(output_rules(Outline(save_graph(tmp_path, text))), 0.01, [found(0, 0)])
    instability = comparer.instability(found(0, 0), found(1, 0.01))
    assert (comparer.first_flaw([Pair(found(0, 0), found(2, error), instability)]) is None) == same
