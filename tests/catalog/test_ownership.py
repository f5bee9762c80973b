"""Which pairs of a database and a blob store open, and what a wrong pair can harm."""

import json
import shutil
import sqlite3
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from enginesmith.catalog import Catalog
from enginesmith.catalog.adoption import adopt
from enginesmith.catalog.blob_store import MARK_NAME, checked_path
from enginesmith.catalog.ownership import StoreMismatch
from enginesmith.system.settings import Settings, SettingsError
from tests.catalog.stocking import add_version


class Site:
    """Makes databases of one kind, and hosts on them. Stores are folders, by name."""

    def __init__(self, folder, postgres):
        self.folder, self.postgres, self.hosts = folder, postgres, []

    def database(self):
        if self.postgres:
            return self.postgres.new_database()
        return f"sqlite:///{self.folder}/{uuid.uuid4().hex}.db"

    def dump(self, url):
        if self.postgres:
            return self.postgres.copy_of(url)
        copy = self.database()
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as source:
            source.execute("VACUUM INTO ?", [copy.removeprefix("sqlite:///")])
        return copy

    def copy(self, store, name):
        shutil.copytree(self.folder / store, self.folder / name)

    def host(self, url, store):
        """It has yet to look at its store."""
        blob_url = str(self.folder / store)
        self.settings = Settings(data_dir=str(self.folder), database_url=url, blob_url=blob_url)
        self.hosts.append(host := Catalog(self.settings))
        host.database.migrate()
        return host

    def start(self, url, store):
        (host := self.host(url, store)).blobs.ownership.require()
        return host

    def adopt(self, url, store, source=None, force=False):
        host = self.host(url, store)
        source = source and self.host(url, source).blobs.store
        adopt(self.settings, host.blobs.ownership, host.blobs.store, source, force)
        return host

    def upload(self, host, name="m", content=b"model"):
        return add_version(host, self.folder, name, content)[1]

    def forget_tie(self, host):
        """Leaves the pair as a release from before marks did."""
        (self.folder / host.blobs.store.name / MARK_NAME).unlink()
        execute(host, "UPDATE store_tie SET store_place = NULL")

    def age_mark(self, store, seconds):
        mark = json.loads((file := self.folder / store / MARK_NAME).read_text())
        file.write_text(json.dumps(mark | {"used_at": mark["used_at"] - seconds}))


@pytest.fixture(params=["sqlite", "postgres"])
def site(request, tmp_path):
    made = Site(tmp_path, request.param == "postgres" and request.getfixturevalue("postgres"))
    yield made
    for host in made.hosts:
        host.database.close()


@pytest.fixture
def production(site):
    """The database's URL, a host on the store "blobs", and the one file that it has."""
    host = site.start(url := site.database(), "blobs")
    return url, host, site.upload(host)


def execute(host, statement):
    with host.database.write() as connection:
        connection.exec_driver_sql(statement)


def delete(host, name="m"):
    host.models.delete(name)
    host.blobs.free_unused()


def has(host, blob):
    return blob in host.blobs.store.files() and checked_path(host.blobs.store, blob)


def refused(fault):
    return pytest.raises(StoreMismatch, match=fault)


def starts_at_once(hosts):
    with ThreadPoolExecutor(len(hosts)) as pool:
        starts = [pool.submit(host.blobs.ownership.require) for host in hosts]
    return [start.exception() for start in starts]


def test_hosts_that_start_at_once_agree_on_one_store(site):
    url = site.database()
    errors = starts_at_once([site.host(url, store) for store in "ababab"])
    assert errors[0::2] == [None] * 3 or errors[1::2] == [None] * 3
    assert sum(isinstance(error, StoreMismatch) for error in errors) == 3


def test_of_two_databases_that_start_at_once_only_one_can_write(site):
    starts_at_once(hosts := [site.host(site.database(), "blobs") for _ in range(2)])
    assert sorted(error is None for error in starts_at_once(hosts)) == [False, True]


@pytest.mark.parametrize("is_marked", [True, False])
def test_a_new_database_and_a_second_store_are_refused(site, production, is_marked):
    url, host, blob = production
    if not is_marked:
        site.forget_tie(host)
    with refused("another database"):
        site.start(site.database(), "blobs")
    with refused("same ENGINESMITH_BLOB_URL"):
        site.start(url, "own")
    assert has(site.start(url, "blobs"), blob)


def test_a_dump_cannot_use_the_original_s_store_and_gets_its_own(site, production):
    url, host, blob = production
    staging = site.dump(url)
    with refused("another copy of this database"):
        site.start(staging, "blobs")
    with pytest.raises(SettingsError, match="Another database was using"):
        site.adopt(staging, "blobs")
    delete(site.host(site.dump(url), "blobs"))
    assert has(host, blob)

    own = site.adopt(staging, "staging", source="blobs")
    assert has(own, blob)
    delete(own)
    assert not has(own, blob)
    assert has(site.start(url, "blobs"), blob)


def test_a_snapshot_that_has_fallen_behind_is_refused_but_a_failover_is_not(site, production):
    url, host, _ = production
    execute(host, "UPDATE store_tie SET used_at = used_at - 60")
    site.start(url, "blobs")
    execute(host, "UPDATE store_tie SET used_at = used_at - 600")
    with refused("another copy of this database"):
        site.start(url, "blobs")


def test_a_restored_backup_opens_and_stays_apart_from_the_original(site, production):
    url, host, blob = production
    restored = site.dump(url)
    site.upload(host, "later", b"later")
    site.copy("blobs", "backup")
    assert starts_at_once([site.host(restored, "backup") for _ in range(3)]) == [None] * 3
    delete(site.start(restored, "backup"))
    for pair in ((restored, "blobs"), (url, "backup")):
        with refused("another copy"):
            site.start(*pair)
    assert has(site.start(url, "blobs"), blob)


def test_a_database_that_replaces_a_lost_one_adopts_the_store_and_shuts_it_out(site, production):
    url, host, blob = production
    restored = site.dump(url)
    site.age_mark("blobs", 600)
    site.adopt(restored, "blobs")
    with refused("another database"):
        site.upload(host, content=b"other")
    delete(host)
    assert has(site.start(restored, "blobs"), blob)


def test_a_whole_copy_of_the_store_takes_its_place(site, production):
    url, host, blob = production
    site.copy("blobs", "short")
    later = site.upload(host, content=b"later")
    with refused("lacks 1 of"):
        site.start(url, "short")
    site.copy("blobs", "stale")
    site.age_mark("stale", 600)
    site.copy("blobs", "moved")
    moved = site.start(url, "moved")
    assert has(moved, blob)
    assert has(moved, later)
    for store in ("blobs", "stale"):
        with refused("no longer uses"):
            site.start(url, store)


def test_a_store_that_lacks_files_is_adopted_only_by_force(site, production):
    url, host, blob = production
    checked_path(host.blobs.store, blob).write_bytes(b"rot")
    with pytest.raises(SettingsError, match="lacks 1 of"):
        site.adopt(url, "new", source="blobs")
    site.start(url, "blobs")
    assert site.adopt(url, "new", force=True).blobs.store.files() == []
    site.start(url, "new")


def test_two_databases_that_shared_a_store_before_marks_lose_nothing(site, production):
    url, host, shared = production
    site.forget_tie(host)
    # Staging has its rows, and its files lie among production's.
    staging = site.start(staging_url := site.database(), "elsewhere")
    site.upload(staging)
    own = site.upload(staging, "own", b"own")
    site.forget_tie(staging)
    shutil.copytree(site.folder / "elsewhere", site.folder / "blobs", dirs_exist_ok=True)

    delete(site.start(url, "blobs"))
    with refused("another database"):
        site.start(staging_url, "blobs")
    moved = site.adopt(staging_url, "staging", source="blobs")
    assert has(moved, shared)
    assert has(moved, own)
    site.adopt(url, "blobs").blobs.free_unused()
    assert host.blobs.store.files() == []


def test_a_full_disk_does_not_stop_deletes(site, production, monkeypatch):
    def fail(_content):
        raise OSError("No space left on device")

    _, host, blob = production
    site.age_mark("blobs", 600)
    execute(host, "UPDATE store_tie SET used_at = used_at - 100")
    monkeypatch.setattr(host.blobs.store, "write_mark", fail)
    delete(host)
    assert not has(host, blob)


def test_a_data_folder_opens_when_copied_or_with_an_older_database(tmp_path):
    def start(name):
        host = Catalog(Settings(data_dir=str(tmp_path / name)))
        host.database.migrate()
        with closing(host.database):
            host.blobs.ownership.require()
        return host

    _, blob = add_version(host := start("data"), tmp_path)
    execute(host, "UPDATE store_tie SET used_at = used_at - 86400")
    host.database.close()
    assert has(start("data"), blob)
    shutil.copytree(tmp_path / "data", tmp_path / "backup")
    assert has(start("backup"), blob)
    (tmp_path / "data").rename(tmp_path / "moved")
    assert has(start("moved"), blob)
