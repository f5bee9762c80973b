"""Idempotency-Key: a repeat gets the first upload, and anything else is refused."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tests.support.models import scale
from tests.support.operations import NO_GPU, stored_blobs, with_weights_at
from tests.support.pictures import colour_classifier
from tests.support.service import Service, npz, refusal, unique_name

REUSED = (422, "idempotency_key_reused")


def new_key():
    return {"Idempotency-Key": uuid.uuid4().hex}


def test_a_repeated_idempotency_key_returns_the_first_upload(each_service):
    name, key = unique_name(), new_key()

    def upload(wait):
        return each_service.upload(scale(), name=name, headers=key, wait=wait)

    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(upload, [False, False]))
    replies.append(upload(True))
    assert [reply.status_code for reply in replies] == [202, 202, 201]
    assert len({(reply.json()["version"], reply.json()["build"]["id"]) for reply in replies}) == 1
    assert len(each_service.http.get(f"/models/{name}").json()["builds"]) == 1


def test_a_key_with_another_upload_is_refused_and_stores_nothing(each_service):
    name, key, model = unique_name(), new_key(), with_weights_at("parts/w.bin")
    weights = ("data", ("w.bin", bytes(16)))
    first = {"model": model, "name": name, "files": [weights], "headers": key, "dims": "N=1:2:4"}
    build, before = each_service.deploy(**first), stored_blobs(each_service)
    sample = ("sample", ("s.npz", npz(x=np.ones((1, 4), np.float32))))
    other = with_weights_at("parts/w.bin")
    other.graph.node[0].op_type = "Mul"
    changes = {
        "file": {"model": other},
        "name": {"name": f"{name}x"},
        "data": {"files": [("data", ("w.bin", b"another 16 bytes"))]},
        "sample": {"files": [weights, sample]},
        "labels": {"files": [weights, ("labels", ("l.txt", b"a\nb\nc\nd"))]},
        "dims": {"dims": None},
        "backend": {"backend": "tensorrt"},
        "stage": {"stage": "true"},
        "tags": {"tags": '{"commit": "4f2a"}'},
        "version": {"version": "7"},
    }
    for part, change in changes.items():
        assert f"differs in its '{part}'." in refusal(
            each_service.upload(**first | change), *REUSED
        )
    assert stored_blobs(each_service) <= before

    # What was built since does not count, and neither does the spelling.
    each_service.http.post(f"/models/{name}/versions/1/builds", json={"batching": "off"})
    respelled = {"dims": ' {"N": [1, 2, 4]}', "precision": "Model", "backend": "onnxruntime"}
    assert each_service.deploy(**first | respelled)["id"] == build["id"]
    assert each_service.http.post("/models", headers=key).json()["build"]["id"] == build["id"]
    assert len(each_service.http.get(f"/models/{name}").json()["versions"]) == 1


def test_a_staged_upload_may_be_repeated_after_its_promotion(service):
    upload = {"name": unique_name(), "headers": new_key(), "stage": "true", "version": "3"}
    build = service.deploy(scale(), **upload)
    promotion = service.http.post(f"/models/{build['model']}/versions/3/promote")
    assert promotion.status_code == 200, promotion.text
    assert service.deploy(scale(), **upload)["id"] == build["id"]


def test_of_two_uploads_at_once_under_one_key_one_is_refused(each_service):
    name, key = unique_name(), new_key()

    def upload(factor):
        return each_service.upload(scale(factor), name=name, headers=key, wait=False)

    with ThreadPoolExecutor() as pool:
        accepted, refused = sorted(pool.map(upload, [2, 3]), key=lambda reply: reply.status_code)
    assert accepted.status_code == 202
    refusal(refused, *REUSED)


def test_a_refit_s_key(each_service):
    upload_key, key = new_key(), new_key()
    first = {"name": unique_name(), "refit": "true"}
    each_service.deploy(scale(2), headers=upload_key, **first)
    path = f"/models/{first['name']}/refit"
    build = each_service.deploy(scale(3), path=path, headers=key)

    assert "'file'" in refusal(each_service.upload(scale(4), path=path, headers=key), *REUSED)
    for response in (
        each_service.upload(scale(3), headers=key, **first),
        each_service.upload(scale(2), headers=upload_key, path=path),
        each_service.upload(scale(3), headers=key, path="/models/another/refit"),
    ):
        assert "route" in refusal(response, *REUSED)

    each_service.deploy(scale(2), name=first["name"])  # The live version cannot be refitted now.
    assert each_service.deploy(scale(3), path=path, headers=key)["id"] == build["id"]


def test_a_repeat_passes_a_full_queue_and_a_host_with_another_default(tmp_path):
    options = {"name": "m", "image": "imagenet", "tolerance": "0.1", "opt_shapes": "x:1x3x8x8"}
    keys = {None: new_key(), "onnxruntime": new_key()}

    def upload(key, backend=None):
        model = colour_classifier()
        return service.upload(model, headers=key, backend=backend, wait=False, **options)

    with Service(tmp_path, "--no-builder", max_queued_builds=2, environment=NO_GPU) as service:
        assert [upload(key, backend).json()["version"] for backend, key in keys.items()] == [1, 2]
        service.environment["ENGINESMITH_DEFAULT_BACKEND"] = "tensorrt"
        service.restart()
        refusal(upload(new_key()), 429)
        assert upload(keys[None]).json()["version"] == 1
        assert "'backend'" in refusal(upload(keys["onnxruntime"]), *REUSED)
