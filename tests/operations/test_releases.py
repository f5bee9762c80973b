"""Every release's data still opens, and its offer still stands. make_release.py saves both."""

import hashlib
import json
import shutil

import numpy as np
import pytest

from enginesmith import __version__
from tests.operations.make_release import ADMIN, KEY, RELEASES
from tests.operations.offer import promises, read_offer
from tests.support import text
from tests.support.models import scale
from tests.support.operations import NO_GPU, ONES, factor_of, log_of
from tests.support.pictures import best_labels, plain, send_pictures
from tests.support.service import Service, output, refusal

# Each has its upgrade step in the changelog.
WITHDRAWN = {"finding codes: blocked_layout_undone"}


@pytest.fixture(scope="module")
def offer(shared_service):
    return read_offer(shared_service)


@pytest.mark.parametrize("suffix", ["tar.xz", "json"])
def test_this_release_has_left_its_files(suffix):
    assert (RELEASES / f"{__version__}.{suffix}").is_file()


@pytest.mark.parametrize("release", sorted(RELEASES.glob("*.json")), ids=lambda path: path.name)
def test_all_that_a_release_offered_is_still_offered(offer, release):
    assert sorted(promises(json.loads(release.read_text())) - promises(offer) - WITHDRAWN) == []


@pytest.mark.parametrize(
    ("removed", "broken"),
    [
        ('"POST /models/{name}/tune"', "POST /models/{name}/tune"),
        ('".waiting_for"', "GET /builds reply 200 application/json.items[].waiting_for: string"),
        ('".timeout_ms"', "POST /infer request application/json.timeout_ms: optional"),
        ("--minShapes", "enginesmith upload: --minShapes"),
        ("ENGINESMITH_MAX_QUEUE_BYTES", "settings: ENGINESMITH_MAX_QUEUE_BYTES"),
        ("runner_lost", "error codes: runner_lost"),
        ("git_lfs_pointer", "finding codes: git_lfs_pointer"),
        ("enginesmith_rows_total", "enginesmith_rows_total: counter"),
    ],
)
def test_a_removal_is_noticed(offer, removed, broken):
    poorer = json.loads(json.dumps(offer).replace(removed, '"x"' if '"' in removed else "x"))
    assert broken in promises(offer) - promises(poorer)


def check_since_0_2(service, released):
    vectors = service.http.post("/v1/embeddings", json={"model": "text", "input": "a cat"}).json()
    assert np.allclose(vectors["data"][0]["embedding"], text.unit(text.means(["a cat"])), atol=1e-5)
    assert best_labels(send_pictures(service, "picture", plain("red"), top_k=1)) == ["red"]
    for start in (True, False):
        step = service.infer("sums", {"x": [[1, 0]]}, sequence_id=1, sequence_start=start)
    assert output(step).tolist() == [[2, 0]]

    first, second = released["versions"]
    assert (first["tags"], second["staged"]) == ({"team": "search"}, True)
    assert (released["shadow"]["version"], released["replicas"], released["isolated"]) == (
        2,
        2,
        True,
    )
    assert (factor_of(service, "released"), factor_of(service, "released", version=2)) == (2, 3)
    assert len(released["builds"][1]["precisions"]) == 3
    (key,) = service.http.get("/keys").json()["items"]
    assert (key["name"], key["models"]) == ("team", ["text"])
    assert service.http.get("/events", params={"model": "released"}).json()["items"]


def check_since_0_3(service, models):
    assert factor_of(service, "shifting") == 2
    for name in ("guarded", "shifting"):
        assert models[name]["builds"][0]["verification"]["examples"] == 1
        (example,) = service.http.get(f"/models/{name}/versions/1/examples").json()
        assert example["request"] == {"inputs": ONES}
    sent = {"model": "prompted", "input": "cat"}
    (vector,) = service.http.post("/v1/embeddings", json=sent).json()["data"]
    assert np.allclose(vector["embedding"], text.unit(text.means(["the cat"])), atol=1e-5)


@pytest.mark.parametrize("release", sorted(RELEASES.glob("*.tar.xz")), ids=lambda path: path.name)
def test_a_data_folder_opens_and_serves(tmp_path, release):
    shutil.unpack_archive(release, tmp_path / "data")
    since_0_3 = not release.name.startswith(("0.1.", "0.2."))
    with Service(tmp_path, environment=NO_GPU, admin_keys=ADMIN, pipelines=since_0_3) as service:
        models = {model["name"]: model for model in service.http.get("/models").json()["items"]}
        names = ["external", "failed", "plan", "queued", "scale"]
        if not release.name.startswith("0.1."):
            names += ["picture", "released", "sums", "text"]
            check_since_0_2(service, models["released"])
        if since_0_3:
            names += ["guarded", "prompted", "shifting"]
            check_since_0_3(service, models)
        assert list(models) == sorted(names)
        newest = {name: model["builds"][0] for name, model in models.items()}

        assert (models["scale"]["live_version"], models["scale"]["keep_loaded"]) == (1, True)
        assert (factor_of(service, "scale"), factor_of(service, "scale", version=2)) == (2, 3)
        assert models["scale"]["builds"][1]["profiles"]["default"]["x"]["max"] == [4, 4]
        assert service.http.get("/models/scale/traffic").is_success
        assert output(service.infer("external", ONES)).tolist() == [[1, 2, 3, 4]]

        assert "Unheard" in newest["failed"]["findings"][0]["message"]
        assert newest["failed"]["findings"][0]["options"] == {"backend": "tensorrt"}
        assert "Failed" in log_of(service, newest["failed"])
        plan = service.http.get(f"/builds/{newest['plan']['id']}/engine").content
        assert hashlib.sha256(plan).hexdigest() == newest["plan"]["engine"]["sha256"]
        refusal(service.infer("plan", ONES), 503, "cannot_run_here")

        assert service.finished(newest["queued"]["id"])["state"] == "succeeded"
        first = {"name": "scale", "headers": KEY, "dims": "N=1:2:4"}
        assert service.deploy(scale(2), **first)["version"] == 1
        refusal(service.upload(scale(3), **first), 422, "idempotency_key_reused")
        assert service.upload(scale(), name="deleted", wait=False).json()["version"] == 2
        again = service.http.post(
            "/models/external/versions/1/builds?wait=true", json={"batching": "off"}
        )
        assert again.status_code == 201, again.text
        assert "Traceback" not in service.log
