"""What two builds take, and how far apart their answers are."""

from dataclasses import replace

import numpy as np
import pytest

from enginesmith.api.comparison import requests
from enginesmith.api.comparison.answers import OutputTally
from enginesmith.core.compatibility import interface_changes
from enginesmith.core.profiles import Profile, Range
from enginesmith.core.signature import ImageInput, Signature
from enginesmith.core.tensors import TensorSpec
from enginesmith.core.traffic import Seen

X, Y = TensorSpec("x", "FP32", (-1, -1)), TensorSpec("y", "FP32", (-1, 2))


def signature(*lengths, rows=(1, 8), inputs=(X,), outputs=(Y,), **more):
    profiles = [
        Profile("default" + "2" * n, {"x": Range((rows[0], low), (rows[0], low), (rows[1], high))})
        for n, (low, high) in enumerate(lengths or [(1, 64)])
    ]
    return Signature(list(inputs), list(outputs), profiles, **{"batchable": True} | more)


@pytest.mark.parametrize(
    ("change", "breaks"),
    [
        ({"inputs": [replace(X, name="z")]}, True),
        ({"inputs": [replace(X, datatype="FP16")]}, True),
        ({"inputs": [replace(X, shape=(-1, 4))]}, True),
        ({"inputs": [X, replace(X, name="z")]}, True),
        ({"inputs": [X, replace(X, name="z", optional=True)]}, False),
        ({"outputs": [replace(Y, shape=(-1, 3))]}, True),
        ({"outputs": [replace(Y, name="z")]}, True),
        ({"outputs": [Y, replace(Y, name="z")]}, False),
        ({"labels": {"y": ["dog", "cat"]}}, True),
        ({"labels": {}}, True),
    ],
)
def test_each_change_is_named_and_judged(change, breaks):
    old = signature(labels={"y": ["cat", "dog"]})
    assert interface_changes(old, old) == []
    assert interface_changes(old, replace(old, **change))[0].breaking == breaks


def test_a_narrower_profile_breaks_unless_the_rows_can_be_split():
    def breaks(new, traffic=()):
        return any(one.breaking for one in requests.refused_shapes(signature(), new, traffic))

    assert breaks(signature((1, 32)))
    assert breaks(signature(rows=(1, 2), batchable=False))
    assert not breaks(signature(rows=(1, 2)))
    assert not breaks(signature((1, 32), (33, 128)))
    assert breaks(signature((1, 8), (33, 128)), [Seen((("x", (1, 16)),))])
    assert not breaks(signature(), [Seen((("x", (1, 999)),)), Seen((("gone", (1,)),))])


def test_a_sample_is_cut_into_batches_that_both_take(tmp_path):
    rows = np.arange(10, dtype=np.float32).reshape(5, 2)
    np.savez_compressed(tmp_path / "s.npz", rows)
    batches = requests.sample_batches(tmp_path / "s.npz", signature(), signature(rows=(2, 2)))
    assert [batch["x"][:, 0].tolist() for batch in batches] == [[0, 2], [4, 6], [8, 0]]


def test_pictures_are_brought_to_each_engines_size():
    small = signature(
        inputs=[TensorSpec("x", "UINT8", (-1, 4, 4, 3))], images={"x": ImageInput(4, 4)}
    )
    fitted = requests.SharedInput(np.full((2, 8, 6, 3), 7, np.uint8)).tensor(small.inputs[0], small)
    np.testing.assert_array_equal(fitted, np.full((2, 4, 4, 3), 7))


def difference(old, new, labels=([], [])):
    tally = OutputTally(*labels, 0)
    tally.add(np.array(old), np.array(new))
    return tally.result()


def test_errors_classes_and_cosines():
    found = difference([[1.0, 0], [0, 2]], [[1.0, 0], [2, 0]])
    assert (found.max_abs_error, found.relative_error, found.top_class_agreement) == (2, 1, 0.5)
    assert (found.cosine, found.min_cosine) == (0.5, 0)
    assert difference([[1.0, 0]], [[0.0, 1]], (["a", "b"], ["b", "a"])).top_class_agreement == 1
    assert difference([1, 2, 3, 4], [1, 2, 3, 5]).top_class_agreement == 0.75
    assert difference([[0.2], [0.9]], [[0.3], [0.9]]).top_class_agreement is None
    assert difference([[0.0, -np.inf]], [[0.0, -np.inf]]).max_abs_error == 0


@pytest.mark.parametrize("new", [[[1.0, np.nan]], [[1.0, np.inf]], [[1.0, 2, 3]]])
def test_what_cannot_be_subtracted_has_a_reason_and_no_error(new):
    found = difference([[1.0, 2]], new)
    assert (found.max_abs_error, bool(found.reason)) == (None, True)
