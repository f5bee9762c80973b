"""Where a pin goes in the cases that need a GPU, or several hosts, to arise."""

import pytest

from enginesmith.catalog.records import Artifacts, Outcome
from enginesmith.core.findings import Verification
from tests.catalog.stocking import CPU, ORDER, add_version


def finish(catalog, blob, passed=True):
    build = catalog.queue.claim([CPU])
    outcome = Outcome(verification=Verification(passed), artifacts=Artifacts(blob, blob))
    catalog.queue.finish(build, outcome, None, "")
    return build


@pytest.fixture
def blob(catalog, tmp_path):
    """Of a model with versions 1 to 4, which is pinned to 3."""
    for _ in range(4):
        _, blob = add_version(catalog, tmp_path)
        finish(catalog, blob)
    catalog.releases.update("m", {"pinned_version": 3})
    return blob


@pytest.mark.parametrize(
    ("unloadable", "pin"), [((), 2), ((2,), 1), ((1, 2), None), ((2, 3), 1), ((1, 2, 3), 2)]
)
def test_what_this_host_cannot_load(catalog, blob, unloadable, pin):
    catalog.models.delete("m", 3, unloadable)
    assert catalog.models.get("m").pinned_version == pin


@pytest.mark.parametrize(("is_active", "pin"), [(False, 2), (True, 1)])
def test_a_build_that_failed_verification_at_its_first_load(catalog, blob, is_active, pin):
    catalog.builds.add("m", 2, ORDER)
    wrong = finish(catalog, blob, passed=False)
    catalog.releases.pin_build("m", 2, wrong.id if is_active else None)
    catalog.models.delete("m", 3)
    assert catalog.models.get("m").pinned_version == pin


@pytest.mark.parametrize(("examples", "code"), [(0, "verification_failed"), (3, "example_differs")])
def test_a_failure_at_the_first_load_becomes_one_finding(catalog, blob, examples, code):
    catalog.builds.add("m", 2, ORDER)
    build = finish(catalog, blob, passed=None)
    for _ in range(2):
        failed = Verification(False, reason="It differs.", examples=examples)
        catalog.builds.record_verification(build.id, failed)
    (finding,) = catalog.builds.get(build.id).findings
    assert (finding.severity, finding.code) == ("error", code)
    assert finding.message.endswith("It differs.")
