"""What a promotion, a pin or a deletion leaves behind."""

from dataclasses import replace
from datetime import UTC, datetime

import pytest

from enginesmith.catalog.succession import live_build
from enginesmith.core.errors import Conflict
from enginesmith.core.targets import Target
from enginesmith.core.trials import Trial
from tests.catalog.stocking import ORDER, add_version
from tests.catalog.test_succession import finish

STAGED = replace(ORDER, staged=True)


@pytest.fixture
def blob(catalog, tmp_path):
    """Of a model with version 1, and versions 2 and 3 staged."""
    for order in (ORDER, STAGED, STAGED):
        _, blob = add_version(catalog, tmp_path, order=order)
        finish(catalog, blob)
    return blob


def promote(catalog, version, build=None):
    newest = next(one for one in catalog.models.get("m").builds if one.version == version)
    catalog.releases.promote("m", version, (build or newest).id)
    return catalog.models.get("m")


def trial(version):
    return Trial(version, 0.1, None, datetime.now(UTC))


def test_a_promotion_pins_only_where_it_must(catalog, blob):
    catalog.releases.update("m", {"canary": trial(3), "shadow": trial(2)})
    model = promote(catalog, 3)
    assert (live_build(model).version, model.pinned_version) == (3, None)
    assert (model.canary, model.shadow.version) == (None, 2)
    assert promote(catalog, 2).pinned_version == 2
    assert promote(catalog, 3).pinned_version == 3


def test_a_promoted_build_brings_its_twin_for_another_gpu_and_no_other(catalog, blob):
    for _ in range(2):
        catalog.builds.add("m", 1, STAGED)
    older, newer = finish(catalog, blob), finish(catalog, blob)
    twin = catalog.builds.repeat_once(older.id, Target("tensorrt", "10", "9.0"), "another GPU")
    assert twin.staged
    assert live_build(promote(catalog, 1, older)).id == older.id
    assert [catalog.builds.get(one.id).staged for one in (twin, newer)] == [False, True]


def test_an_engine_that_failed_verification_is_not_promoted(catalog, blob):
    catalog.builds.add("m", 1, STAGED)
    with pytest.raises(Conflict, match="failed verification"):
        promote(catalog, 1, finish(catalog, blob, passed=False))


def test_a_trial_ends_with_its_version_and_nothing_staged_succeeds_the_live_one(catalog, blob):
    catalog.releases.update("m", {"canary": trial(2), "pinned_version": 1})
    catalog.models.delete("m", 2)
    catalog.models.delete("m", 1)
    model = catalog.models.get("m")
    assert (model.canary, model.pinned_version, live_build(model)) == (None, None, None)


def test_a_late_verdict_does_not_end_the_next_canary(catalog, blob):
    catalog.releases.update("m", {"canary": (first := trial(2))})
    catalog.releases.update("m", {"canary": (second := trial(3))})
    catalog.releases.end_failed_canary("m", first, "It failed.")
    assert catalog.models.get("m").canary == second
