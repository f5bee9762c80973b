"""Every release's data folder still opens. make_release.py says what is in them."""

import hashlib
import tarfile

import pytest

from enginesmith import __version__
from tests.operations.make_release import KEY, RELEASES
from tests.support.models import scale
from tests.support.operations import NO_GPU, ONES, factor_of, log_of
from tests.support.service import Service, output, refusal


def test_this_release_has_left_one():
    assert (RELEASES / f"{__version__}.tar.xz").is_file()


@pytest.mark.parametrize("release", sorted(RELEASES.glob("*.tar.xz")), ids=lambda path: path.name)
def test_a_data_folder_opens_and_serves(tmp_path, release):
    with tarfile.open(release) as archive:
        archive.extractall(tmp_path / "data", filter="data")
    with Service(tmp_path, environment=NO_GPU) as service:
        models = {model["name"]: model for model in service.http.get("/models").json()["items"]}
        assert list(models) == ["external", "failed", "plan", "queued", "scale"]
        newest = {name: model["builds"][0] for name, model in models.items()}

        assert (models["scale"]["live_version"], models["scale"]["keep_loaded"]) == (1, True)
        assert (factor_of(service, "scale"), factor_of(service, "scale", version=2)) == (2, 3)
        assert models["scale"]["builds"][1]["profiles"]["default"]["x"]["max"] == [4, 4]
        assert service.http.get("/models/scale/traffic").is_success
        assert output(service.infer("external", ONES)).tolist() == [[1, 2, 3, 4]]

        assert "Unheard" in newest["failed"]["findings"][0]["message"]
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
