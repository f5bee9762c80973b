"""Freeing blobs while others are stored."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from enginesmith.catalog import blobs
from enginesmith.catalog.blob_store import DamagedBlob, StoreAway, checked_path, measure
from tests.catalog.stocking import add_version


def test_a_blob_is_never_freed_under_an_upload_of_the_same_bytes(catalog, tmp_path):
    done = threading.Event()

    def free():
        while not done.wait(0.002):
            catalog.blobs.free_unused()

    def upload_and_delete(name):
        for _ in range(30):
            _, blob = add_version(catalog, tmp_path, name)
            checked_path(catalog.blobs.store, blob)
            catalog.models.delete(name)
            catalog.blobs.free_unused()

    with ThreadPoolExecutor() as pool:
        freeing = pool.submit(free)
        try:
            list(pool.map(upload_and_delete, "ab"))
        finally:
            done.set()
        freeing.result()
    assert catalog.blobs.known() == set()
    assert not list(tmp_path.glob("data/blobs/*/*"))


def test_a_killed_writer_s_hold_runs_out(catalog, tmp_path, monkeypatch):
    (file := tmp_path / "file").write_bytes(b"weights")
    blob = measure(file)
    with catalog.blobs.storing({blob: file}):
        catalog.blobs.free_unused()
        checked_path(catalog.blobs.store, blob)
    monkeypatch.setattr(blobs, "HOLD_SECONDS", -1)
    with catalog.blobs.holding([blob]):
        catalog.blobs.free_unused()
        with pytest.raises(DamagedBlob, match="missing"):
            checked_path(catalog.blobs.store, blob)


def test_a_delete_that_failed_keeps_the_same_bytes_out_until_it_can_no_longer_arrive(
    catalog, tmp_path, monkeypatch
):
    def time_out(_sha256):
        raise StoreAway("No answer.")

    add_version(catalog, tmp_path)
    catalog.models.delete("m")
    with monkeypatch.context() as patch:
        patch.setattr(catalog.blobs.store, "delete", time_out)
        catalog.blobs.free_unused()
    catalog.blobs.free_unused()  # That a later delete succeeds says nothing of the first.
    assert catalog.blobs.known() == set()
    monkeypatch.setattr(blobs, "WAIT_SECONDS", 0)
    with pytest.raises(StoreAway, match="still be deleting"):
        add_version(catalog, tmp_path)

    with catalog.database.write() as connection:
        connection.exec_driver_sql("UPDATE blob_deletions SET until = until - 120")
    _, blob = add_version(catalog, tmp_path)
    catalog.blobs.free_unused()
    assert checked_path(catalog.blobs.store, blob).read_bytes() == b"model"
