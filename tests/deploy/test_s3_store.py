"""The S3 store and its cache, on a real SeaweedFS."""

import os
import random
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from enginesmith.catalog.blob_store import DamagedBlob, StoreAway, measure, open_blob_store
from enginesmith.system.settings import Settings, SettingsError
from tests.support.s3 import SECRET, Link, aws_variables

MIB = 2**20


@pytest.fixture
def link(s3):
    with Link(s3.port) as running:
        yield running


@pytest.fixture
def url(s3):
    return s3.new_url()


@pytest.fixture
def open_store(tmp_path, monkeypatch, link, url):
    for name, value in aws_variables(link.port).items():
        monkeypatch.setenv(name, value)
    defaults = {"data_dir": str(tmp_path / "data"), "blob_url": url}
    return lambda **settings: open_blob_store(Settings(**defaults | settings))


@pytest.fixture
def put(tmp_path):
    def put(store, content):
        (file := tmp_path / uuid.uuid4().hex).write_bytes(content)
        store.put(blob := measure(file), file)
        return blob

    return put


@pytest.mark.parametrize("size", [0, 1, 8 * MIB, 16 * MIB + 1])
def test_a_file_comes_back_whole_to_readers_at_once(open_store, put, size):
    store, content = open_store(), random.Random(size).randbytes(size)
    blob = put(store, content)
    with ThreadPoolExecutor(3) as threads:
        paths = list(threads.map(store.local_path, [blob] * 3))
    assert [path.read_bytes() == content for path in paths] == [True] * 3


def test_a_corrupt_cached_copy_is_fetched_again(open_store, put):
    blob = put(store := open_store(), b"weights")
    store.local_path(blob).write_bytes(b"wEights")
    assert store.local_path(blob).read_bytes() == b"weights"


@pytest.mark.parametrize(
    ("stored", "flaw"), [(None, "is missing"), (b"wei", "size"), (b"wEights", "SHA-256")]
)
def test_damage_in_the_bucket_is_named_and_a_new_put_heals_it(
    open_store, put, s3, url, tmp_path, stored, flaw
):
    blob, bucket = put(store := open_store(), b"weights"), s3.client(url)
    bucket.put(blob.sha256, stored) if stored else bucket.delete(blob.sha256)
    with pytest.raises(DamagedBlob, match=flaw):
        store.local_path(blob)
    assert not [path for path in (tmp_path / "data").rglob("*") if path.is_file()]
    assert store.local_path(put(store, b"weights")).read_bytes() == b"weights"


def test_the_cache_drops_the_least_recently_used_but_none_being_read(open_store, put):
    store = open_store(blob_cache_mb=2)
    blobs = [put(store, bytes([number]) * MIB) for number in range(4)]
    paths = [store.local_path(blob) for blob in blobs[:2]]
    os.utime(paths[0], (2, 2))
    os.utime(paths[1], (1, 1))
    paths.append(store.local_path(blobs[2]))
    assert [path.exists() for path in paths] == [True, False, True]

    store.local_path(blobs[0])
    paths.append(store.local_path(blobs[3]))
    assert [path.exists() for path in paths] == [True, False, True, True]

    os.utime(paths[2], (1, 1))
    store.tidy(lambda: {blob.sha256 for blob in blobs})
    assert [path.exists() for path in paths] == [True, False, False, True]


def test_deleted_blobs_leave_the_bucket_and_every_cache(open_store, put, s3, url, tmp_path):
    here, there = open_store(), open_store(data_dir=str(tmp_path / "there"))
    kept, deleted = put(here, b"kept"), put(here, b"deleted")
    paths = [store.local_path(blob) for store in (here, there) for blob in (kept, deleted)]
    here.delete(deleted.sha256)
    here.delete(deleted.sha256)
    there.tidy(lambda: {kept.sha256})
    assert s3.keys(url) == {kept.sha256}
    assert [path.exists() for path in paths] == [True, False, True, False]


@pytest.mark.parametrize("state", ["down", "silent"])
def test_a_store_that_is_away_fails_each_call_and_the_cache_still_serves(
    open_store, put, link, state
):
    patient, store = open_store(), open_store(blob_timeout_seconds=0.2)
    cached, absent = put(patient, b"cached"), put(patient, b"absent")
    patient.local_path(cached)
    link.state = state
    for call in (
        lambda: put(store, b"small"),
        lambda: put(store, bytes(9 * MIB)),
        lambda: store.local_path(absent),
        lambda: store.delete(absent.sha256),
    ):
        with pytest.raises(StoreAway, match="not available"):
            call()
    assert store.local_path(cached).read_bytes() == b"cached"


def test_wrong_keys_are_named(open_store, put, monkeypatch):
    blob = put(open_store(), b"weights")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another-dummy")
    store = open_store()
    for call in (lambda: put(store, b"more"), lambda: store.local_path(blob)):
        with pytest.raises(StoreAway, match="denies access"):
            call()


def test_a_missing_bucket_is_not_taken_for_damage(open_store, put):
    blob = put(open_store(), b"weights")
    with pytest.raises(StoreAway, match="bucket does not exist"):
        open_store(blob_url="s3://absent").local_path(blob)


def test_the_scheme_s_case_and_a_last_slash_do_not_matter(open_store, put, url):
    blob = put(open_store(), b"weights")
    store = open_store(blob_url=f"S3{url[2:]}/")
    assert store.local_path(blob).read_bytes() == b"weights"


@pytest.mark.parametrize(
    "wrong", ["s3://", "s3:/blobs", f"s3://key:{SECRET}@blobs", "s3://blobs/a//b", "gs://blobs"]
)
def test_a_wrong_url_is_refused_without_its_secrets(open_store, wrong):
    with pytest.raises(SettingsError) as raised:
        open_store(blob_url=wrong)
    assert SECRET not in str(raised.value)
