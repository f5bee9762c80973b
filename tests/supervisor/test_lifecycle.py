"""Restarts, loading on demand, the memory budget, and engines that will not load."""

import hashlib

from tests.support.models import scale
from tests.support.operations import NO_GPU, ONES, Load, blob_path, factor_of, log_of, serving
from tests.support.service import Service, eventually, refusal


def loaded(service):
    return {engine["model"] for engine in service.http.get("/system").json()["engines"]}


def test_everything_is_there_after_a_restart(tmp_path, database_url):
    key = {"Idempotency-Key": "release-7"}
    with Service(tmp_path, database_url=database_url, environment=NO_GPU) as service:
        build = service.deploy(scale(2), name="m", headers=key)
        service.deploy(scale(2), name="m")
        service.http.patch("/models/m", json={"live_version": 1, "keep_loaded": True})
        before, log = service.http.get("/models/m").json(), log_of(service, build)

        service.restart()
        eventually(lambda: serving(service, "m")["state"] == "ready")
        before["versions"][1]["serving"]["state"] = "unloaded"
        assert service.http.get("/models/m").json() == before
        assert log_of(service, build) == log
        engine = service.http.get(f"/builds/{build['id']}/engine").content
        assert hashlib.sha256(engine).hexdigest() == build["engine"]["sha256"]
        assert service.infer("m", ONES).json()["version"] == 1
        assert factor_of(service, "m", version=2) == 2
        assert service.deploy(scale(2), name="m", headers=key)["id"] == build["id"]


def test_engines_load_on_demand_and_the_least_recently_used_makes_room(tmp_path):
    with Service(tmp_path, environment=NO_GPU) as service:
        for name in "abc":
            service.deploy(scale(), name=name)
            service.http.patch(f"/models/{name}", json={"isolated": True})

        def alone():
            engines = service.http.get("/system").json()["engines"]
            processes = {engine["pid"] for engine in engines if engine["state"] == "ready"}
            return len(processes) == len(engines) == 3 and engines

        size = max(engine["memory_bytes"] for engine in eventually(alone)) // 2**20
        # Room for two, although an engine that has never loaded is guessed at 64 MiB or more.
        budget = (size + max(size, 65) + 3 * size) // 2
        service.environment["ENGINESMITH_MEMORY_BUDGET_MB"] = str(budget)
        service.restart()

        def use(names):
            for name in names:
                assert factor_of(service, name) == 2
            return loaded(service)

        def keep(name):
            service.http.patch(f"/models/{name}", json={"keep_loaded": True})

        eventually(lambda: [serving(service, name)["state"] for name in "bc"] == ["ready"] * 2)
        assert serving(service, "a")["state"] == "unloaded"
        assert use("bca") == {"c", "a"}
        assert use("cb") == {"c", "b"}
        keep("c")
        assert use("ba") == {"c", "a"}

        keep("a")
        assert "keep_loaded" in refusal(service.infer("b", ONES), 503, "cannot_run_here")
        with Load(service, "a") as load:
            response = service.upload(scale(), name="a")
            load.wait_for_answers()
        assert "ENGINESMITH_MEMORY_BUDGET_MB" in refusal(response, 422, "load_failed")
        assert (list(load.versions), load.failures) == ([1], {})

        service.http.patch("/models/c", json={"keep_loaded": False})
        eventually(lambda: service.http.get("/models/a").json()["live_version"] == 2)


def test_the_old_version_serves_while_a_lost_engine_is_built_again(service):
    name = service.deploy(scale(2))["model"]
    lost = service.deploy(scale(47), name=name)
    blob_path(service, lost["engine"]).unlink()
    service.http.post(f"/v2/repository/models/{name}/unload")
    assert factor_of(service, name) == 2
    assert "missing" in serving(service, name, 2)["reason"]
    eventually(lambda: factor_of(service, name) == 47)
    builds = service.http.get(f"/models/{name}/versions/2").json()["builds"]
    assert [build["state"] for build in builds] == ["succeeded"] * 2
