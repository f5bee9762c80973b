"""Which replies pass for an example's."""

import msgspec
import numpy as np
import pytest

from enginesmith.examples.file import Example
from enginesmith.examples.judge import Judge
from enginesmith.tasks.detection.serve.comparer import DetectionComparer
from enginesmith.tasks.text.serve.comparer import TextComparer

FP16 = 0.03


def difference(judge, expected, reply, **request):
    example = {"request": {"inputs": {}, **request}, "reply": expected}
    return judge.difference(msgspec.convert(example, Example), reply)


def tensor(data, datatype="FP32", name="y"):
    return {"outputs": {name: {"datatype": datatype, "data": np.asarray(data).tolist()}}}


def test_one_large_dimension_does_not_hide_a_wrong_vector():
    noise = np.random.default_rng(0).uniform(-1, 1, (2, 1, 384))
    vector = 0.02 * noise[0] + np.eye(1, 384)
    expected, rounded, wrong = (
        tensor(vector + size * noise[1], name="embedding") for size in (0, 0.001, 0.02)
    )
    assert difference(Judge(FP16, TextComparer()), expected, rounded) is None
    assert "cosine of 0.97" in difference(Judge(FP16, TextComparer()), expected, wrong)
    longer = tensor(2 * vector, name="embedding")
    assert "has the length" in difference(Judge(FP16, TextComparer()), expected, longer)


@pytest.mark.parametrize(
    ("expected", "reply", "words"),
    [
        (tensor([1, "NaN"]), tensor([1.01, "NaN"]), None),
        (tensor([1, 2]), tensor([1, "NaN"]), "NaN"),
        (tensor([900], "INT64"), tensor([901], "INT64"), "it is 901, not 900"),
        (tensor(["a"], "BYTES"), tensor(["b"], "BYTES"), 'it is "b", not "a"'),
        (tensor([True], "BOOL"), tensor([False], "BOOL"), "it is false, not true"),
        (tensor([1.0]), tensor([[1.0]]), "has the shape [1, 1], not [1]"),
        (tensor([1.0], name="z"), tensor([1.0]), "no output 'z', only 'y'"),
        (tensor([{}]), tensor([1.0]), "not in the form"),
        ({"entities": [[]]}, tensor([1.0]), "no 'entities'"),
    ],
)
def test_numbers_are_close_and_all_else_is_equal(expected, reply, words):
    found = difference(Judge(FP16), expected, reply)
    assert words in found if words else found is None


@pytest.mark.parametrize(
    ("reply", "counts"),
    [
        (tensor([1.0]), True),
        ({"detections": [[]]}, True),
        ({"outputs": {"y": {"shape": [1, 4]}}, "pictures": {}}, False),
        (None, False),
    ],
)
def test_only_a_reply_with_values_verifies_end_to_end(reply, counts):
    example = msgspec.convert({"request": {"inputs": {}}, "reply": reply}, Example)
    assert Judge(FP16, DetectionComparer()).has_values(example) == counts


def ranking(**scores):
    classes = [{"label": label, "score": score} for label, score in scores.items()]
    return {"outputs": {"y": {"score": "softmax", "classes": [classes]}}}


def test_only_classes_that_tie_may_change_places():
    expected = ranking(cat=0.41, dog=0.4, car=0.1)
    assert difference(Judge(FP16), expected, ranking(dog=0.41, cat=0.4, bus=0.1)) is None
    assert difference(Judge(FP16), expected, ranking(car=0.41, dog=0.4, cat=0.1))
    assert difference(Judge(FP16), ranking(cat=0.9), ranking(dog=0.9))


def test_detections_may_come_and_go_only_at_the_threshold():
    def differs(*found, **request):
        judge = Judge(FP16, DetectionComparer())
        return difference(judge, {"detections": [[car]]}, {"detections": [found]}, **request)

    car = {"index": 0, "label": "car", "score": 0.9, "box": [100.0, 100.0, 200.0, 150.0]}
    faint = car | {"score": 0.26, "box": [0.0, 0.0, 9.0, 9.0]}
    assert differs(faint, car | {"score": 0.89, "box": [101.0, 99.0, 202.0, 150.0]}) is None
    assert "is not expected" in differs(car, faint, threshold=0.1)
    assert "'score' is 0.7" in differs(car | {"score": 0.7})
    assert "'box' is" in differs(car | {"box": [115.0, 100.0, 200.0, 150.0]})
    assert "is missing" in differs(faint, top_k=1)
