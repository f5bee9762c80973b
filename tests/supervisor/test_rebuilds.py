"""What a GPU host queues after an upgrade, on a real catalog. Its GPU is only described."""

import asyncio
from dataclasses import replace

import pytest
from sqlalchemy import text

from enginesmith.catalog import Catalog
from enginesmith.catalog.records import Artifacts, BuildOrder, Outcome
from enginesmith.core.targets import Gpu, Host, Runtime, Target
from enginesmith.options.build import BuildOptions
from enginesmith.supervisor.reconciler import Reconciler
from enginesmith.supervisor.runner_process import RunnerSetup
from enginesmith.system.settings import Settings
from tests.catalog.stocking import CPU, add_version

OLD = Target("tensorrt", "10.12", "8.9", "NVIDIA L4")
UPGRADED, OTHER_GPU = replace(OLD, version="11.0"), replace(OLD, gpu_model="NVIDIA L40S")
FP16 = BuildOptions("tensorrt", precision="fp16")


class Site:
    def __init__(self, folder, database_url):
        self.folder = folder
        self.settings = Settings(data_dir=str(folder), database_url=database_url)
        self.catalog = Catalog(self.settings)
        self.catalog.database.migrate()

    def add(self, name, target=OLD, options=FP16):
        _, self.blob = add_version(self.catalog, self.folder, name, order=BuildOrder(options))
        self.finish(target)

    def finish(self, target, error=None):
        artifacts = None if error else Artifacts(self.blob, self.blob)
        outcome = Outcome(error, target=target, artifacts=artifacts)
        self.catalog.queue.finish(self.catalog.queue.claim([target]), outcome, None, "")

    def start_host(self, target):
        """Returns its routes, and the builds that are then queued, oldest first."""
        gpu = Gpu(0, "GPU-0", target.gpu_model, target.device, 2**34)
        host = Host([Runtime(CPU, True, True), Runtime(target, True, True, gpu)], [gpu])
        setup = RunnerSetup(self.settings, self.catalog.blobs.store, self.folder, -1, print, None)

        async def start():
            fleet = Reconciler(setup, host, self.catalog, lambda _: 0.0, lambda _: None)
            for _ in range(3):
                await fleet.refresh()
            return fleet.routes

        return asyncio.run(start()), self.catalog.builds.page(100, None, None, ["queued"])[::-1]


@pytest.fixture
def site(tmp_path, database_url):
    made = Site(tmp_path, database_url)
    yield made
    made.catalog.database.close()


@pytest.mark.parametrize("target", [UPGRADED, OTHER_GPU], ids=["upgrade", "another GPU"])
def test_each_version_is_queued_once_and_live_ones_first(site, target):
    for name in "aabb":
        site.add(name)
    site.add("c", CPU, BuildOptions("onnxruntime"))
    site.catalog.releases.update("a", {"pinned_version": 1})
    assert site.start_host(OLD)[1] == []

    routes, queued = site.start_host(target)
    assert [f"{build.model}{build.version}" for build in queued] == ["b2", "a1", "b1", "a2"]
    assert all((build.wanted, build.options) == (str(target), FP16) for build in queued)
    assert f"This host runs {target}" in str(routes["b"].versions[2].reason)
    assert site.start_host(target)[1] == queued


def test_neither_a_failure_nor_a_mixed_fleet_loops(site):
    site.add("m")
    site.start_host(UPGRADED)
    site.finish(UPGRADED, error="It does not build.")
    site.start_host(OTHER_GPU)
    site.finish(OTHER_GPU)
    assert [site.start_host(target)[1] for target in (OLD, UPGRADED, OTHER_GPU)] == [[], [], []]


def test_a_rollback_to_a_build_holds_on_every_kind_of_gpu(site):
    site.add("m")
    site.start_host(OTHER_GPU)
    site.finish(OTHER_GPU)
    site.catalog.builds.add("m", 1, BuildOrder(replace(FP16, batching="off")))
    site.finish(OLD)
    _, repeat, first = site.catalog.models.get("m").builds
    site.catalog.releases.roll_back("m", first.id)
    for target, build in ((OLD, first), (OTHER_GPU, repeat)):
        routes, queued = site.start_host(target)
        assert (routes["m"].live_build, queued) == (build.id, [])


def test_an_older_engine_for_the_cpu_serves_but_is_no_substitute(site):
    site.add("m", CPU, BuildOptions("onnxruntime"))
    site.catalog.builds.add("m", 1, BuildOrder(FP16))
    site.finish(OLD)
    routes, (queued,) = site.start_host(UPGRADED)
    assert (routes["m"].versions[1].backend, queued.options) == ("onnxruntime", FP16)


def test_an_engine_built_with_no_gpu_needs_no_rebuild(site):
    site.add("m", Target("tensorrt-rtx", "1.4"))
    routes, queued = site.start_host(Target("tensorrt-rtx", "1.4", "8.9", "NVIDIA L4"))
    assert (routes["m"].live_version, queued) == (1, [])


def test_an_engine_of_0_1_0_serves_on_any_model_of_its_compute_capability(site):
    site.add("m")
    stored = '{"name": "tensorrt", "version": "10.12", "device": "8.9"}'
    with site.catalog.database.change() as connection:
        connection.execute(text(f"UPDATE builds SET target = '{stored}'"))
    for target in (OLD, OTHER_GPU):
        routes, queued = site.start_host(target)
        assert (routes["m"].live_version, queued) == (1, [])
    routes, (queued,) = site.start_host(replace(OLD, device="7.5", gpu_model="Tesla T4"))
    assert (routes["m"].live_version, "Tesla T4" in queued.wanted) == (None, True)
