"""What two builds take, and how far apart their answers are."""

import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from enginesmith.api.comparison import requests
from enginesmith.api.comparison.answers import AnswerTally, OutputTally
from enginesmith.core.compatibility import interface_changes
from enginesmith.core.profiles import Profile, Range
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import TensorSpec
from enginesmith.core.traffic import Seen
from enginesmith.tasks.comparing import TaskComparer
from enginesmith.tasks.detection.serve.comparer import DetectionComparer
from enginesmith.tasks.serving import TaskAnswer, TaskRequest
from enginesmith.tasks.text.serve.comparer import TextComparer
from tests.cli.test_commands import run_on
from tests.examples.test_guard import SWAPPED, embeddings
from tests.support import detectors, text
from tests.support.service import npz, unique_name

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


def agrees(old, new, task=None, **more):
    described = signature(**more)
    tally = AnswerTally(described, described, task or TaskComparer())
    tally.add(TaskRequest(inputs={}, deadline=0), old, new)
    return tally.agrees()


def test_answers_agree_in_their_tasks_own_way():
    def of(name, *row):
        return TaskAnswer(outputs={name: np.float32([row])})

    assert agrees(of("y", 1, 2), of("y", 1.01, 2))
    assert not agrees(of("y", 1, 2), of("y", 2, 4))
    assert agrees(of("y", 1, 2), of("y", 2, 4), labels={"y": ["cat", "dog"]})
    assert agrees(of("embedding", 1, 1.01), of("embedding", 1.01, 1), TextComparer())
    assert not agrees(of("embedding", 1, 2), of("embedding", 0, 2), TextComparer())
    assert agrees(of("y", 1, 2), of("y", 2, 1), DetectionComparer()) is None


def test_a_release_with_the_wrong_tokenizer_fails_though_it_has_a_sample(service):
    ids = np.array([text.encoding("the cat sat").ids])
    tokens = npz(input_ids=ids, attention_mask=ids * 0 + 1, token_type_ids=ids * 0)
    sample, fields = ("sample", ("s.npz", tokens)), {"task": "embed", "name": unique_name()}
    service.deploy(text.encoder(), files=[text.tokenizer_part(), embeddings()], **fields)
    wrong = text.tokenizer_part(text.tokenizer_json(SWAPPED))
    service.deploy(text.encoder(), files=[wrong, sample], stage=True, **fields)
    limit = ("--min-cosine", 0.999, "--json")
    report = run_on(service.url, "compare", f"{fields['name']}:2", *limit, status=1)
    assert report["sources"] == {"examples": 3, "sample": 1, "built_in": 10}
    assert report["breaches"][0].startswith("'embedding' has a min_cosine of 0.")
    assert report["speed"]["speedup"] > 0
    same = run_on(service.url, "compare", f"{fields['name']}:1", *limit)
    assert same["sources"] == {"examples": 3}


def test_prompts_and_the_activation_count_though_the_graph_is_the_same(service):
    fields = {"task": "rerank", "name": unique_name(), "files": [text.tokenizer_part()]}
    service.deploy(text.encoder(classes=1), prompts='{"query": "cat "}', **fields)

    def compared(**options):
        service.deploy(text.encoder(classes=1), stage=True, **options, **fields)
        return service.http.post(f"/models/{fields['name']}/compare", json={}).json()

    reworded = compared(prompts='{"query": "dog "}')
    assert reworded["compatible"]
    assert reworded["outputs"]["logits"]["max_abs_error"] > 1e-3
    broken = compared(activation="none")
    assert not broken["compatible"]
    scale, prompt = (change["message"] for change in broken["changes"])
    assert scale.startswith("Its activation was sigmoid, and is none")
    assert prompt == "The prompt 'query' is gone."


def test_detections_are_matched_as_sets_in_each_pictures_own_pixels(service):
    scene = detectors.scene((64, 64), red=(8, 8, 24, 24), blue=(32, 16, 56, 48))
    sample = ("sample", ("s.npz", npz(x=[np.asarray(Image.open(io.BytesIO(scene)))] * 20)))
    fields = {"task": "detect", "name": unique_name()}
    service.deploy(detectors.yolo(names=detectors.NAMES), files=[sample], **fields)
    service.deploy(detectors.yolo("N, 3, 128, 128", names=detectors.NAMES), stage=True, **fields)
    service.deploy(detectors.yolo(names="{0: 'red', 1: 'navy'}"), stage=True, **fields)
    larger, renamed = (
        service.http.post(f"/models/{fields['name']}/compare", json={"version": version}).json()
        for version in (2, 3)
    )
    assert larger["sources"] == {"sample": 20, "built_in": 6}
    assert larger["outputs"].keys() == {"detections"}
    assert larger["outputs"]["detections"]["top_class_agreement"] > 0.8
    assert 0 < renamed["outputs"]["detections"]["top_class_agreement"] < 0.6
