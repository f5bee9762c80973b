"""Every fault in turn, in a seeded order, under load."""

import hashlib
import json
import os
import random
import signal
import sqlite3
import subprocess
from contextlib import ExitStack, closing, contextmanager, suppress

import psutil
import pytest

from tests.support import missing
from tests.support.models import scale
from tests.support.operations import (
    NO_GPU,
    ONES,
    Load,
    begin_request,
    begin_upload,
    blob_path,
    corrupt,
    factor_of,
    frozen_child,
    is_gone,
    scratch_folders,
    stored_blobs,
)
from tests.support.postgres import Postgres
from tests.support.service import Service, eventually, refusal

SEED = int(os.environ.get("FAULT_SEED", "6"))
DISK_BYTES = 48 * 2**20


@contextmanager
def small_disk(folder):
    """Yields whether it could be mounted."""
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", f"size={DISK_BYTES}", "tmpfs", folder]
    if subprocess.run(mount, capture_output=True).returncode:
        yield False
        return
    try:
        yield True
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def kill(processes):
    assert processes
    for process in processes:
        process.kill()
    eventually(lambda: all(map(is_gone, processes)))


class Faults:
    def __init__(self, service, postgres, chance):
        self.service = service
        self.postgres = postgres
        self.chance = chance
        self.loaded = service.deploy(scale(2), name="loaded")
        # By name: the factor of each upload that got 202.
        self.acknowledged = {"loaded": 2}

    def upload(self, factor=None):
        """A new factor needs a build of its own."""
        factor = factor or 10 + len(self.acknowledged)
        response = self.service.upload(scale(factor), wait=False)
        assert response.status_code == 202, response.text
        self.acknowledged[response.json()["name"]] = factor
        return response.json()["build"]["id"]

    def kill_the_api(self, load):
        self.upload(factor=2)
        with begin_upload(self.service):
            eventually(lambda: list(self.service.data_dir.glob("tmp/upload-*/*")))
            kill(self.service.children("api.main"))

    def kill_a_runner(self, load):
        kill([self.service.runner("loaded")])

    def kill_the_worker(self, load):
        build = self.upload()
        child = frozen_child(self.service)
        kill(self.service.children("worker.main"))
        eventually(lambda: is_gone(child))
        assert self.service.finished(build)["state"] == "succeeded"

    def kill_a_build_child(self, load):
        build = self.upload()
        kill([frozen_child(self.service)])
        assert self.service.finished(build)["findings"][0]["code"] == "build_crashed"

    def fill_the_disk(self, load):
        build, filler = self.upload(), self.service.data_dir / "filler"
        child = frozen_child(self.service)
        with suppress(OSError), filler.open("wb", buffering=0) as file:
            for _ in range(DISK_BYTES // 4096):
                file.write(bytes(4096))
        refusal(self.service.upload(bytes(2**21), wait=False), 503, "disk_full")
        load.wait_for_answers()
        child.resume()
        eventually(lambda: is_gone(child) and not scratch_folders(self.service))
        filler.unlink()
        ended = self.service.finished(build)
        assert ended["state"] == "succeeded" or ended["findings"][0]["code"] == "storage_failed"

    def take_the_database_away(self, load):
        """A build that ends meanwhile keeps its engine."""
        build = self.upload()
        child = frozen_child(self.service)
        with self._database_away():
            assert self.service.http.get("/health/ready").status_code == 200
            child.resume()
            eventually(lambda: is_gone(child))
            assert self.service.http.post("/v2/repository/models/loaded/unload").is_success
            load.wait_for_answers()
        assert self.service.finished(build)["state"] == "succeeded"

    def corrupt_an_engine(self, load):
        corrupt(blob_path(self.service, self.loaded["engine"]))
        kill([self.service.runner("loaded")])
        eventually(lambda: len(self.service.http.get("/models/loaded").json()["builds"]) == 2)

    def drop_clients(self, load):
        body = json.dumps({"model": "loaded", "inputs": {"x": [[7, 7, 7, 7]] * 32}}).encode()
        for _ in range(20):
            sent = self.chance.choice([body, body[: self.chance.randrange(len(body))]])
            begin_request(self.service, "/infer", "application/json", len(body), sent).close()
        for _ in range(3):
            begin_upload(self.service, sent=self.chance.randrange(2**21)).close()

    @contextmanager
    def _database_away(self):
        if self.postgres:
            self.postgres.stop("immediate")
            refusal(self.service.http.get("/models"), 503, "database_unavailable")
            assert self.service.http.get("/system").json()["database_available"] is False
            yield
            self.postgres.start()
        else:
            with closing(sqlite3.connect(self.service.data_dir / "enginesmith.db", 60)) as other:
                other.execute("BEGIN EXCLUSIVE")
                yield


# With the only errors that the load may see meanwhile.
FAULTS = {
    Faults.kill_the_api: {"disconnected"},
    Faults.kill_a_runner: {"runner_lost"},
    Faults.kill_the_worker: set(),
    Faults.kill_a_build_child: set(),
    Faults.fill_the_disk: set(),
    Faults.take_the_database_away: set(),
    Faults.corrupt_an_engine: {"runner_lost", "cannot_run_here"},
    Faults.drop_clients: set(),
}


def wait_until_idle(service):
    active = {"state": ["queued", "running"]}
    eventually(lambda: not service.http.get("/builds", params=active).json()["items"])
    eventually(lambda: not scratch_folders(service))


def check_uploads(service, acknowledged):
    listed = {model["name"]: model for model in service.http.get("/models").json()["items"]}
    assert listed.keys() == acknowledged.keys()
    for name, factor in acknowledged.items():
        digest = hashlib.sha256(scale(factor).SerializeToString()).hexdigest()
        assert listed[name]["versions"][0]["file"]["sha256"] == digest
        if listed[name]["builds"][0]["state"] == "failed":
            again = service.http.post(f"/models/{name}/versions/1/builds?wait=true")
            assert again.status_code == 201, again.text
        assert factor_of(service, name) == factor


@pytest.mark.timeout(900)
@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_no_fault_loses_an_upload_strands_a_build_or_gives_a_wrong_answer(tmp_path, database):
    chance, temporary = random.Random(f"{SEED} {database}"), tmp_path / "temporary"
    temporary.mkdir()
    with ExitStack() as stack:
        has_disk = stack.enter_context(small_disk(tmp_path / "data"))
        postgres = stack.enter_context(Postgres()) if database == "postgres" else None
        service = Service(
            tmp_path,
            workers=2,
            database_url=postgres and postgres.new_database(),
            build_lease_seconds=5,
            stall_seconds=300,
            environment=NO_GPU | {"TMPDIR": str(temporary)},
        )
        faults, seen = Faults(stack.enter_context(service), postgres, chance), set()
        for fault in chance.sample(list(FAULTS), len(FAULTS)):
            if fault is Faults.fill_the_disk and not has_disk:
                continue
            with Load(service, "loaded") as load:
                load.wait_for_answers()
                seen.update(service.children())
                fault(faults, load)
                wait_until_idle(service)
                load.wait_for_answers()
            assert load.wrong == [], fault.__name__
            assert load.failures.keys() <= FAULTS[fault], fault.__name__

        seen.update(service.children())
        for process in seen:
            with suppress(psutil.NoSuchProcess):
                assert not [m.path for m in process.memory_maps() if m.path.startswith("/dev/shm")]
        assert "Traceback" not in service.log
        service.restart(signal.SIGKILL)
        eventually(lambda: all(map(is_gone, seen)))
        check_uploads(service, faults.acknowledged)
        assert service.infer("loaded", ONES).json()["version"] == 1

        for name in faults.acknowledged:
            service.http.delete(f"/models/{name}")
        eventually(lambda: not service.children("runner.main"))
        assert stored_blobs(service) == set()
        seen.update(service.children())
        assert service.stop() == 0
        assert all(map(is_gone, seen))
        assert [*service.data_dir.glob("tmp/*"), *temporary.iterdir()] == []
    if not has_disk:
        missing("a tmpfs cannot be mounted, so all faults but a full disk were tried")
