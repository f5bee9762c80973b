"""Folders whose names would mean something else in a URL."""

import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager

import pytest

from enginesmith.catalog import Catalog
from enginesmith.system.settings import Settings
from tests.catalog.stocking import add_version
from tests.operations.make_release import RELEASES
from tests.support.operations import NO_GPU, factor_of, with_weights_at
from tests.support.service import Service


@contextmanager
def opened(folder, **settings):
    catalog = Catalog(Settings(data_dir=str(folder), **settings))
    catalog.database.migrate()
    with closing(catalog.database):
        yield catalog


def names_in(folder):
    with opened(folder) as catalog:
        return [model.name for model in catalog.models.page(10)]


def test_a_service_keeps_everything_in_a_folder_of_any_name(tmp_path):
    folder = tmp_path / "store" / "what?mode=ro#1" / "my%20models [*] é's:@"
    with Service(tmp_path, data_dir=folder, environment=NO_GPU) as service:
        weights = [("data", ("w%20?.bin", bytes(16)))]
        service.deploy(with_weights_at("w%20?.bin"), name="m", files=weights)
        assert factor_of(service, "m") == 1
    assert (folder / "enginesmith.db").is_file()
    assert list((tmp_path / "store").iterdir()) == [folder.parent]


@pytest.mark.parametrize(("first", "second"), [("what?/a", "what?/b"), ("a b", "a%20b")])
def test_two_folders_share_nothing(tmp_path, first, second):
    with opened(tmp_path / first) as catalog:
        add_version(catalog, tmp_path)
    assert (names_in(tmp_path / first), names_in(tmp_path / second)) == (["m"], [])


def test_a_blob_folder_is_a_path(tmp_path):
    with opened(tmp_path, blob_url=f"{tmp_path}/a%20b?/c://d") as catalog:
        _, blob = add_version(catalog, tmp_path)
    assert (tmp_path / "a%20b?/c:/d" / blob.sha256[:2] / blob.sha256).is_file()


def test_a_file_that_is_no_database_is_not_taken_for_a_misplaced_one(tmp_path):
    (tmp_path / "what?" / "blobs").mkdir(parents=True)
    (tmp_path / "what").write_text("notes")
    assert names_in(tmp_path / "what?") == []


@pytest.mark.parametrize(
    ("name", "misplaced"), [("what?/it's", "what"), ("my%20models", "my models/enginesmith.db")]
)
def test_a_misplaced_database_is_named_and_the_advice_brings_it_back(tmp_path, name, misplaced):
    folder, stray, written = tmp_path / name, tmp_path / misplaced, tmp_path / "written.db"
    shutil.unpack_archive(RELEASES / "0.1.0.tar.xz", folder)
    stray.parent.mkdir(exist_ok=True)
    # As a killed service leaves it, with its last write only in the log.
    with closing(sqlite3.connect((folder / "enginesmith.db").rename(written))) as database:
        database.execute("UPDATE models SET pinned_version = 2 WHERE name = 'scale'")
        database.commit()
        for end in ("", "-wal"):
            shutil.copy(f"{written}{end}", f"{stray}{end}")

    command = [sys.executable, "-m", "enginesmith", "migrate", "--data-dir", folder]
    refused = subprocess.run(command, capture_output=True, text=True)
    assert refused.returncode == 2
    assert f"put it at {stray}." in refused.stderr
    assert not (folder / "enginesmith.db").exists()

    subprocess.run(refused.stderr.splitlines()[1], shell=True, check=True)
    with opened(folder) as catalog:
        assert catalog.models.get("scale").pinned_version == 2
