"""A data folder as 0.2.0 left it, with builds that it batched, padded or read wrongly."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from enginesmith.catalog import Catalog
from enginesmith.catalog.tables import builds
from enginesmith.system.settings import Settings
from tests.cli.test_commands import run_on
from tests.operations.make_rechecks import ARCHIVE, filling_in
from tests.operations.make_release import ADMIN
from tests.support import text
from tests.support.detectors import detr, found, scene, yolo
from tests.support.operations import NO_GPU, log_of
from tests.support.pictures import best_labels, colour_classifier, plain, send_pictures
from tests.support.service import Service, Worker, eventually, output, refusal
from tests.tasks.text.test_readings import CLIP, close, embed, run

RARE_ROW = {"x": [[-999, 7]]}
IDS = {"ids": [[0, 1]]}
RECHECKED = "has checked the batching again"


def newest_builds(service):
    models = service.http.get("/models").json()["items"]
    return {model["name"]: model["builds"][0] for model in models}


def under_load(service, model, inputs):
    """Returns the distinct answers to one request that many clients send, and the largest batch."""
    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(lambda _: service.infer(model, inputs), range(96)))
    answers = {tuple(output(reply).flat) for reply in replies}
    return answers, max(reply.json()["batch_size"] for reply in replies)


def check_unsafe_models(service):
    assert under_load(service, "sized", RARE_ROW) == ({(1, 7)}, 1)
    assert output(service.infer("sized", {"x": [[-999, 7]] * 3})).tolist() == [[3, 7]] * 3
    assert output(service.infer("long", {"x": [[-999, 7, 7]]})).tolist() == [[3, 7, 7]]


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory):
    """Serves the folder with no worker at first, and then lets a worker recheck it."""
    folder = tmp_path_factory.mktemp("upgraded")
    shutil.unpack_archive(ARCHIVE, folder / "data")
    with Service(folder, environment=NO_GPU, admin_keys=ADMIN, no_builder="true") as service:
        before = newest_builds(service)
        assert not any(build["batching"] for build in before.values())
        check_unsafe_models(service)
        assert under_load(service, "plain", IDS) == ({(10, 20)}, 1)
        refusal(service.infer("sized", {"x": [[-999, 7]] * 33}), 503, "unavailable")
        service.infer("sums", {"x": [[1, 0]]}, sequence_id=1, sequence_start=True)

        with Worker(folder, environment=NO_GPU):
            for build in before.values():
                eventually(lambda build=build: RECHECKED in log_of(service, build))
            eventually(lambda: under_load(service, "plain", IDS)[1] > 1)
            step = service.infer("sums", {"x": [[1, 0]]}, sequence_id=1)
            assert output(step).tolist() == [[2, 0]]
            yield service, before, newest_builds(service)


def test_each_build_is_decided_again_in_place(upgraded):
    service, before, after = upgraded
    for name, build in after.items():
        assert (build["id"], build["engine"]) == (before[name]["id"], before[name]["engine"])
    assert [name for name, build in after.items() if not build["batching"]] == ["sized"]
    assert (
        service.http.get("/models/sized/versions/1").json()["active_build"] == after["sized"]["id"]
    )

    def codes(name):
        return {finding["code"] for finding in after[name]["findings"]}

    assert "not_batchable" in codes("sized")
    assert codes("long") & {"not_padded", "padding_proved"} == {"not_padded"}
    for name in after.keys() - {"sized", "long", "clip"}:
        assert after[name]["findings"] == before[name]["findings"]


def test_answers_are_right_afterwards(upgraded):
    service, _, _ = upgraded
    check_unsafe_models(service)
    assert under_load(service, "plain", IDS)[0] == {(10, 20)}
    assert output(service.infer("plain", {"ids": [[3]] * 33})).tolist() == [[40]] * 33
    eventually(lambda: service.infer("sized", {"x": [[-999, 7]] * 33}).status_code == 422)


def test_a_refit_decides_for_itself(upgraded):
    service, _, _ = upgraded
    assert not service.deploy(filling_in("N, 2", 0), path="/models/sized/refit")["batching"]
    assert under_load(service, "sized", RARE_ROW) == ({(1, 7)}, 1)


def test_a_misread_version_warns_and_keeps_its_vectors_until_it_is_rebuilt(upgraded):
    service, _, after = upgraded
    ids = text.encoding("a cat").ids
    pooled, own = run(CLIP, "last_hidden_state", ids).mean(0), run(CLIP, "text_embeds", ids)
    (warning,) = service.http.get("/models/clip").json()["warnings"]
    assert (warning["code"], warning["options"]) == ("misread", {"text_output": "text_embeds"})
    assert "Version 1 is misread" in run_on(service.url, "models", "--key", ADMIN).stderr
    close(embed(service, after["clip"], ["a cat"], version=1)[0], text.unit(pooled))
    service.deploy(CLIP, path="/models/clip/refit")
    close(embed(service, after["clip"], ["a cat"], version=2)[0], text.unit(pooled))

    service.http.post("/models/clip/versions/1/builds?wait=true", json=warning["options"])
    close(embed(service, after["clip"], ["a cat"], version=1)[0], text.unit(own))
    warnings = service.http.get("/models/clip").json()["warnings"]
    assert not any("Version 1" in one["message"] for one in warnings)


def test_engines_for_pictures_still_refit(upgraded):
    service, _, _ = upgraded
    service.deploy(colour_classifier(gain=-1.0), path="/models/picture/refit")
    assert best_labels(send_pictures(service, "picture", plain("yellow"), top_k=1)) == ["blue"]
    picture = scene((64, 64), red=(8, 16, 24, 40))
    for name, model, input_name in (
        ("yolo", yolo(), "x"),
        ("detr", detr("N, 3, 64, 64"), "pixel_values"),
    ):
        service.deploy(model, path=f"/models/{name}/refit")
        ((_, boxes),) = found(send_pictures(service, name, picture, name=input_name))
        np.testing.assert_allclose(boxes, [[8, 16, 24, 40]], atol=1)


def test_an_equal_upload_reuses_no_build_that_awaits_its_recheck(upgraded):
    service, _, _ = upgraded
    first = service.deploy(filling_in("N, 3", 0))
    catalog = Catalog(Settings(data_dir=str(service.data_dir)))
    unproved = replace(catalog.builds.get(first["id"]).signature, batchable=True)
    with catalog.database.change() as connection:
        # The lease keeps the worker's recheck away.
        stale = {"signature": unproved, "lease_until": 2.0**40}
        connection.execute(builds.update().filter_by(id=first["id"]).values(**stale))
    catalog.database.close()
    second = service.deploy(filling_in("N, 3", 0))
    assert "Reusing" not in log_of(service, second)
    assert "Reusing" in log_of(service, service.deploy(filling_in("N, 3", 0)))
