"""Removes what deletions and killed processes leave behind."""

import time
from contextlib import suppress

from enginesmith.catalog import Catalog
from enginesmith.system.scratch import sweep_scratch
from enginesmith.system.settings import Settings


def tidy(settings: Settings, catalog: Catalog) -> None:
    sweep_scratch(settings)
    catalog.blobs.free_unused()
    catalog.blobs.store.tidy(catalog.blobs.known)
    caches = list((settings.cache_path / "runtime").glob("*"))
    known = catalog.blobs.known() if caches else set()
    for path in caches:
        with suppress(FileNotFoundError):
            # A recent cache may belong to an engine whose build has yet to store it.
            is_old = path.stat().st_mtime < time.time() - settings.build_timeout_seconds
            if is_old and path.name.partition("-")[0] not in known:
                path.unlink()
