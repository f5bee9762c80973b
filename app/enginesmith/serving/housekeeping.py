"""Removes what deletions and killed processes leave behind."""

import time

from enginesmith.catalog import Catalog
from enginesmith.scratch import sweep_scratch
from enginesmith.settings import Settings


def tidy(settings: Settings, catalog: Catalog) -> None:
    sweep_scratch(settings)
    catalog.blobs.free_unused()
    catalog.blobs.store.tidy(catalog.blobs.known)
    # A recent cache may belong to an engine whose build has yet to store it.
    caches = [
        path
        for path in (settings.cache_path / "runtime").glob("*")
        if path.stat().st_mtime < time.time() - settings.build_timeout_seconds
    ]
    known = catalog.blobs.known() if caches else set()
    for path in caches:
        if path.name.partition("-")[0] not in known:
            path.unlink(missing_ok=True)
