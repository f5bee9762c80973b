"""Which stored builds a worker rechecks, and in what order, on both databases."""

from dataclasses import replace

from enginesmith.catalog.records import Artifacts, Outcome
from enginesmith.catalog.tables import builds
from enginesmith.core.findings import Finding
from enginesmith.core.signature import PROOF_REVISION, READING_REVISION, Signature
from tests.catalog.stocking import CPU, add_version

UNPROVED = Signature([], [], [], batchable=True)
PROVED = replace(UNPROVED, proof_revision=PROOF_REVISION)


def add(catalog, folder, name, signature):
    _, blob = add_version(catalog, folder, name)
    outcome = Outcome(target=CPU, signature=signature, artifacts=Artifacts(blob, blob))
    catalog.queue.finish(catalog.queue.claim([CPU]), outcome, None, "")
    with catalog.database.write() as connection:  # Its worker is long gone.
        connection.execute(builds.update().values(lease_until=0))


def test_each_is_claimed_once_and_live_versions_first(catalog, tmp_path):
    for name in "aabb":
        add(catalog, tmp_path, name, UNPROVED)
    add(catalog, tmp_path, "proved", PROVED)
    add(catalog, tmp_path, "alone", UNPROVED.unshared())
    catalog.releases.update("a", {"pinned_version": 1})
    claimed = iter(catalog.rechecks.claim, None)
    assert [f"{build.model}{build.version}" for build in claimed] == ["b2", "a1", "b1", "a2"]


def test_a_task_that_an_older_release_read_is_checked_once(catalog, tmp_path):
    old = replace(PROVED, family="text")
    checked = replace(old, reading_checked=READING_REVISION)
    add(catalog, tmp_path, "old", old)
    add(catalog, tmp_path, "new", checked)
    (build,) = iter(catalog.rechecks.claim, None)
    catalog.rechecks.finish(build, checked, [Finding("warning", "misread", "It pools wrongly.")])
    catalog.rechecks.postpone(build, -1)
    assert (build.model, catalog.rechecks.claim()) == ("old", None)
    assert [finding.code for finding in catalog.builds.get(build.id).findings] == ["misread"]


def test_a_postponed_recheck_returns_and_a_finished_one_does_not(catalog, tmp_path):
    add(catalog, tmp_path, "m", UNPROVED)
    catalog.rechecks.postpone(catalog.rechecks.claim(), -1)
    build, lost = catalog.rechecks.claim(), Finding("info", "not_batchable", "Rows mix.")
    for _ in range(2):  # As when its claim ran out, and two workers did the work.
        catalog.rechecks.finish(build, PROVED.unshared(), [lost])
    catalog.rechecks.postpone(build, -1)
    stored, log = catalog.builds.read_log(build.id)
    assert catalog.rechecks.claim() is None
    assert (stored.signature.batchable, len(stored.findings), len(log)) == (False, 1, 1)
