"""Claims, leases and the guard on a worker's writes, on both databases."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
from sqlalchemy import update

from enginesmith.api.routes.schemas import waiting_for
from enginesmith.catalog import Catalog
from enginesmith.catalog.builds import Builds
from enginesmith.catalog.queue import MAX_LOST_ATTEMPTS, ClaimLost, Queue
from enginesmith.catalog.records import BuildOrder, Outcome, Worker
from enginesmith.catalog.tables import builds
from enginesmith.core.errors import Overloaded
from enginesmith.core.targets import Target
from enginesmith.options.build import BuildOptions
from tests.catalog.stocking import CPU, ORDER, add_version

AMPERE, HOPPER = Target("tensorrt", "10.12", "8.0"), Target("tensorrt", "10.12", "9.0")


def claim_all(settings, start):
    queue, claimed = Catalog(settings).queue, []
    start.wait()
    while build := queue.claim([CPU]):
        claimed.append(build.id)
    return claimed


def test_each_build_is_claimed_once_by_several_processes(catalog, settings, tmp_path):
    queued = [add_version(catalog, tmp_path)[0].id]
    with catalog.database.change() as connection:
        queued += [catalog.builds.add_within(connection, "m", 1, ORDER).id for _ in range(199)]
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(4, context) as pool:
        shares = list(pool.map(claim_all, [settings] * 4, [manager.Barrier(4)] * 4))
    assert sorted(build for share in shares for build in share) == sorted(queued)
    assert catalog.builds.count_by_state() == {"running": 200}


def test_a_worker_claims_the_oldest_build_for_a_target_that_it_has(catalog, tmp_path):
    for_cpu, _ = add_version(catalog, tmp_path)
    for_hopper = catalog.builds.add("m", 1, BuildOrder(BuildOptions("tensorrt"), HOPPER))
    for_any_gpu = catalog.builds.add("m", 1, BuildOrder(BuildOptions("tensorrt")))
    assert catalog.queue.claim([AMPERE]).id == for_any_gpu.id
    assert catalog.queue.claim([AMPERE]) is None
    assert [catalog.queue.claim([HOPPER, CPU]).id for _ in range(2)] == [for_cpu.id, for_hopper.id]


def test_a_build_waits_for_its_gpu_model_unless_0_1_0_queued_it(catalog, tmp_path):
    l4, l40s = (Target("tensorrt", "10.12", "8.9", f"NVIDIA {name}") for name in ("L4", "L40S"))
    order = BuildOrder(BuildOptions("tensorrt"), l4)
    new, old = (add_version(catalog, tmp_path, order=order)[0] for _ in range(2))
    with catalog.database.change() as connection:
        stored = "tensorrt 10.12 on compute capability 8.9"
        connection.execute(update(builds).filter_by(id=old.id).values(wanted=stored))
    workers = [Worker("id", "host", [l40s])]
    assert "NVIDIA L4)" in waiting_for(new, workers)
    assert waiting_for(catalog.builds.get(old.id), workers) is None
    assert catalog.queue.claim([l40s]).id == old.id
    assert catalog.queue.claim([l40s]) is None
    assert catalog.queue.claim([l4]).id == new.id


def test_a_worker_that_lost_its_lease_can_write_no_more(catalog, tmp_path):
    add_version(catalog, tmp_path)
    lapsed = Queue(catalog.database, lease_seconds=-1).claim([CPU])
    catalog.queue.recover_lost()
    current = catalog.queue.claim([CPU])
    catalog.queue.recover_lost()
    with pytest.raises(ClaimLost):
        catalog.queue.report(lapsed, "compile", 0.5, "late\n")
    with pytest.raises(ClaimLost):
        catalog.queue.finish(lapsed, Outcome("late"), None, "late\n")
    catalog.queue.finish(current, Outcome("a\0b"), None, "a\0b\n")
    build, log = catalog.builds.read_log(current.id)
    assert (build.state, build.error) == ("failed", "a\ufffdb")
    assert "late" not in str(log)


def test_a_build_that_loses_every_worker_fails(catalog, tmp_path):
    build, _ = add_version(catalog, tmp_path)
    careless = Queue(catalog.database, lease_seconds=-1)
    for _ in range(MAX_LOST_ATTEMPTS):
        careless.release(careless.claim([CPU]), "Given back, which does not count.\n")
        assert careless.claim([CPU])
        catalog.queue.recover_lost()
    failed = catalog.builds.get(build.id)
    assert (failed.state, failed.findings[0].code) == ("failed", "worker_lost")


def test_hosts_that_want_the_same_rebuild_queue_one(catalog, tmp_path):
    first, _ = add_version(catalog, tmp_path)
    with ThreadPoolExecutor(4) as pool:
        added = pool.map(lambda _: catalog.builds.repeat_once(first.id, HOPPER, "GPU"), range(4))
    assert len([build for build in added if build]) == 1


def test_a_full_queue_refuses(catalog, tmp_path):
    add_version(catalog, tmp_path)
    with pytest.raises(Overloaded, match="already queued"):
        Builds(catalog.database, max_queued=1).add("m", 1, ORDER)


def test_uploads_at_once_get_numbers_of_their_own(catalog, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        added = list(pool.map(lambda _: add_version(catalog, tmp_path)[0], range(12)))
    assert sorted(build.version for build in added) == list(range(1, 13))
