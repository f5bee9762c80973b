"""Gives a database a blob store on the operator's word, for moves, restores and copies."""

import shutil
from contextlib import suppress

from enginesmith.catalog.blob_store import BlobStore, DamagedBlob, checked_path
from enginesmith.catalog.ownership import Ownership
from enginesmith.system.scratch import scratch_folder
from enginesmith.system.settings import Settings, SettingsError


def adopt(
    settings: Settings,
    ownership: Ownership,
    store: BlobStore,
    source: BlobStore | None,
    force: bool,
) -> None:
    """Fills `store` from `source`, and takes it. Without `force`, it refuses to risk any file."""
    if not force and ownership.is_used_by_another():
        raise SettingsError(
            f"Another database was using {store.name} within the last three minutes, and would "
            "lose its files to this one. Set ENGINESMITH_BLOB_URL to a store of this one's own. "
            "If the other is gone for good, wait, or add --force."
        )
    if source:
        _copy(settings, ownership.missing_files(), source, store)
    if not force and (missing := ownership.missing_files()):
        raise SettingsError(
            f"{store.name} lacks {len(missing)} of this database's files, such as "
            f"{min(missing)[:12]}. Name a store that has them whole with --copy-from. If they "
            "are lost, add --force, and upload those models again."
        )
    ownership.take()


def _copy(settings: Settings, wanted: set[str], source: BlobStore, store: BlobStore) -> None:
    for blob in source.files():
        if blob.sha256 in wanted:
            # A damaged file stays missing. `put` gets a copy, as it may move its file away.
            with suppress(DamagedBlob), scratch_folder(settings, "adopt") as folder:
                store.put(blob, shutil.copyfile(checked_path(source, blob), folder / "blob"))
