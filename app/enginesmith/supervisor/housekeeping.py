"""Removes what deletions and killed processes leave behind."""

import time
from contextlib import suppress

from enginesmith.catalog import Catalog
from enginesmith.catalog.sequence_claims import SequenceClaims
from enginesmith.ipc.tickets import Tickets
from enginesmith.system.scratch import sweep_scratch
from enginesmith.system.settings import Settings

# A host that has renewed no claim for this much longer than a sequence may idle holds none.
_DEAD_HOST_SECONDS = 24 * 3600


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


def release_abandoned_sequences(
    settings: Settings, claims: SequenceClaims, tickets: Tickets
) -> None:
    """Releases this host's claims on sequences that have ended or idled, and renews the others."""
    # A ticket's use is noted only when its step has been answered.
    longest_pause = settings.sequence_idle_seconds + settings.request_timeout_ms / 1000
    abandoned = []
    for ticket, name in claims.renew(longest_pause + _DEAD_HOST_SECONDS).items():
        entry = tickets.find(name)
        if not entry or entry.ticket != ticket or entry.last_used < time.time() - longest_pause:
            tickets.revoke(name, ticket)
            abandoned.append(ticket)
    claims.release(abandoned)
