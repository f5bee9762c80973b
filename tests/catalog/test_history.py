"""What a rollback may return to: after pins, deletes, other hosts' work and an upgrade."""

from datetime import UTC, datetime

import pytest
from alembic import command
from sqlalchemy import MetaData, insert

from enginesmith.catalog import Catalog
from enginesmith.catalog.succession import live_before, live_build
from enginesmith.core.errors import Conflict
from tests.catalog.stocking import ORDER, add_version
from tests.catalog.test_releases import promote, trial
from tests.catalog.test_succession import finish


@pytest.fixture
def upload(catalog, tmp_path):
    def add(count=1):
        for _ in range(count):
            _, blob = add_version(catalog, tmp_path)
            finish(catalog, blob)
        return blob

    return add


def way_back(catalog):
    """Returns the live version, and then those that rollbacks would reach."""
    model = catalog.models.get("m")
    live = live_build(model)
    return [build.version for build in (live, *live_before(model, live))]


def roll_back(catalog, seen=None):
    model = seen or catalog.models.get("m")
    catalog.releases.roll_back("m", live_before(model, live_build(model))[0].id, seen=model)


def pin(catalog, version):
    catalog.releases.update("m", {"pinned_version": version})


def test_the_order_is_that_of_going_live(catalog, upload):
    upload()
    pin(catalog, 1)
    upload(3)
    promote(catalog, 4)
    promote(catalog, 2)
    assert way_back(catalog) == [2, 4, 1]
    roll_back(catalog)
    assert way_back(catalog) == [4, 1]


def test_a_pin_on_an_older_version_counts_as_a_rollback(catalog, upload):
    upload(4)
    pin(catalog, 2)
    assert way_back(catalog) == [2, 1]


def test_only_naming_what_was_left_lets_a_rollback_return_to_it(catalog, upload):
    upload(2)
    roll_back(catalog)
    pin(catalog, None)
    upload()
    assert way_back(catalog) == [3, 1]
    promote(catalog, 2)
    promote(catalog, 3)
    assert way_back(catalog) == [3, 2, 1]


@pytest.mark.parametrize("pinned", [3, None])
def test_a_delete_does_not_return_to_what_was_left(catalog, upload, pinned):
    upload(2)
    roll_back(catalog)
    upload()
    pin(catalog, pinned)
    catalog.models.delete("m", 3)
    assert way_back(catalog) == [1]


def test_a_hosts_repeat_of_a_build_and_a_failed_canary_are_no_steps(catalog, upload):
    blob = upload(2)
    catalog.builds.repeat_once(live_build(catalog.models.get("m")).id, None, "damaged")
    finish(catalog, blob)
    catalog.releases.update("m", {"canary": (canary := trial(1))})
    catalog.releases.end_failed_canary("m", canary, "It failed.")
    assert way_back(catalog) == [2, 1]
    catalog.builds.add("m", 2, ORDER)
    finish(catalog, blob)
    assert way_back(catalog) == [2, 2, 1]


def test_rollbacks_at_the_same_time_take_one_step(catalog, upload):
    upload(3)
    seen = catalog.models.get("m")
    for _ in range(2):
        roll_back(catalog, seen)
    assert way_back(catalog) == [2, 1]
    upload()
    promote(catalog, 4)
    with pytest.raises(Conflict) as refused:
        roll_back(catalog, seen)
    assert (refused.value.code, way_back(catalog)) == ("live_changed", [4, 2, 1])


@pytest.mark.parametrize(
    ("steps", "pinned", "expected"),
    [
        ("old old old", None, [3, 2, 1]),
        ("old old old", 2, [2, 1]),
        ("upload upload rebuild", None, [2, 2, 1]),
        ("upload rebuild upload", None, [2, 1]),
        ("upload upload pin:1 upload promote:3", 3, [3, 1]),
        ("upload pin:1 upload upload pin: upload", None, [4, 3, 1]),
        ("upload upload pin:1 promote:2 pin: upload", None, [3, 2, 1]),
    ],
)
def test_a_database_with_no_history_gets_one(settings, steps, pinned, expected):
    """`old` is an upload to 0.1.0, which recorded no events."""
    catalog, tables, version = Catalog(settings), MetaData(), 0
    with catalog.database.altering() as alembic:
        command.upgrade(alembic, "0007")
        tables.reflect(connection := alembic.attributes["connection"])

        def add(table, **values):
            connection.execute(insert(tables.tables[table]).values(**values))

        add("models", name="m", last_version=9, pinned_version=pinned, keep_loaded=False)
        for second, step in enumerate(steps.split()):
            time = datetime(2026, 1, 1, 0, 0, second, tzinfo=UTC)
            kind, _, number = step.partition(":")
            version += kind in ("old", "upload")
            row = {"model": "m", "version": version, "created_at": time}
            if kind in ("old", "upload"):
                add("versions", **row, upload={"model": {"sha256": "0", "bytes": 1}})
            if kind in ("old", "upload", "rebuild"):
                ended = {"state": "succeeded", "phase": "done", "fraction": 1, "findings": []}
                attempts = {"attempt": 1, "lost_attempts": 0, "backend": "onnxruntime"}
                add("builds", **row, **ended, **attempts, id=str(second), options={})
            named = int(number) if number else None
            if event := {
                "upload": {"action": "uploaded", "version": version, "details": {}},
                "pin": {"action": "model_changed", "details": {"live_version": named}},
                "promote": {"action": "promoted", "version": named, "details": {}},
            }.get(kind):
                add("events", **event, model="m", time=time)
    catalog.database.migrate()
    assert way_back(catalog) == expected
    catalog.database.close()
