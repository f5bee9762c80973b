"""Entities over HTTP and on the command line."""

import re

import pytest

from enginesmith.client import Client
from enginesmith.core.errors import InvalidInput
from tests.cli.test_commands import run_on
from tests.support.entities import SURE, deploy_tagger
from tests.support.service import refusal


@pytest.fixture(scope="module")
def tagger(shared_service):
    return deploy_tagger(shared_service, max_length=14)


def found(service, model, texts):
    entities = service.infer(model, {"text": texts}).json()["entities"]
    return [[(one["label"], one["start"], one["text"]) for one in row] for row in entities]


def test_tokens_join_by_their_labels_and_offsets_count_characters(service, tagger):
    assert found(service, tagger, ["🐈 é Big dog cat car", "", "the road", "cats"]) == [
        [("PET", 0, "🐈"), ("PET", 4, "Big dog"), ("PET", 12, "cat"), ("CAR", 16, "car")],
        [],
        [],
        [("PET", 0, "cat")],
    ]
    ((entity,),) = service.infer(tagger, {"text": "a cat"}).json()["entities"]
    assert entity.pop("score") == pytest.approx(SURE)
    assert entity == {"label": "PET", "start": 2, "end": 5, "text": "cat"}


def test_a_long_text_loses_no_entity_at_a_windows_edge(service, tagger):
    long = " ".join(f"{'a ' * (n % 5)}big dog" for n in range(200))
    right = [("PET", match.start(), "big dog") for match in re.finditer("big dog", long)]
    assert found(service, tagger, ["car", long]) == [[("CAR", 0, "car")], right]
    refusal(service.infer(tagger, {"text": "a " * 2**18}), 422, "text_too_long")


def test_other_protocols_and_the_command_line(service, tagger):
    sent = {"name": "text", "datatype": "BYTES", "shape": [1], "data": ["a cat"]}
    reply = service.http.post(f"/v2/models/{tagger}/infer", json={"inputs": [sent]}).json()
    assert reply["entities"][0][0]["text"] == "cat"
    wrong = service.http.post(f"/tei/{tagger}/predict", json={"inputs": "a cat"})
    assert "task=entities" in refusal(wrong, 422, "wrong_task")
    refusal(service.infer(tagger, {"text": [["a", "b"]]}), 422, "invalid_request")
    with Client(service.url) as client, pytest.raises(InvalidInput, match="Use infer_json"):
        client.infer(tagger, {"text": ["a cat"]})
    shown = run_on(service.url, "infer", tagger, "road", "a big dog").stdout.splitlines()[1]
    assert shown.split() == ["1", "PET", f"{SURE:.4g}", "2", "9", "big", "dog"]


def test_a_word_may_take_one_label(service):
    assert found(service, deploy_tagger(service, aggregation="first"), ["cats"]) == [
        [("PET", 0, "cats")]
    ]
