"""Keeps this host from running a step of a sequence that another host has taken over.

A step does not ask the database. It trusts a recent reading of the claims that this host has lost.
In return, a host that takes a sequence over waits until no reading from before that is trusted.
"""

import asyncio
import math
import time
from collections.abc import Collection
from contextlib import suppress

from enginesmith.catalog.database import DatabaseAway
from enginesmith.catalog.sequence_claims import SequenceClaims
from enginesmith.ipc.tickets import Tickets

# All hosts must agree on this, so it is no setting.
_TRUST_SECONDS = 1.0


class OtherHosts:
    def __init__(self, claims: SequenceClaims, tickets: Tickets) -> None:
        self._claims = claims
        self._tickets = tickets
        # When the last reading that succeeded began.
        self._read_at = -math.inf
        self._reading: asyncio.Task[bool] | None = None

    async def catch_up(self) -> bool:
        """Revokes the tickets of sequences that were taken over. False if it cannot know them."""
        arrived = time.monotonic()
        # The next reading begins early, so that steps which come often never wait for one.
        while self._read_at < arrived - _TRUST_SECONDS / 2:
            if self._reading is None or self._reading.done():
                self._reading = asyncio.create_task(self._revoke_lost())
            if self._read_at > arrived - _TRUST_SECONDS:
                break
            if not await asyncio.shield(self._reading):
                return False
        return True

    async def take(self, name: bytes, ticket: int | None) -> bool:
        """Returns once no other host can run a step of the sequence. True if one held it."""
        theirs = await asyncio.to_thread(self._claims.take, name, ticket)
        if theirs:
            await asyncio.sleep(_TRUST_SECONDS)
            await asyncio.to_thread(self._claims.settle, theirs)
        return bool(theirs)

    def release_soon(self, tickets: Collection[int]) -> None:
        """Releases revoked tickets' claims, so that another host can use those ids with no wait."""

        def release() -> None:
            with suppress(DatabaseAway):  # The supervisor's housekeeping releases them later.
                self._claims.release(tickets)

        asyncio.get_running_loop().run_in_executor(None, release)

    async def _revoke_lost(self) -> bool:
        begun = time.monotonic()
        try:
            lost = await asyncio.to_thread(self._claims.lost)
        except DatabaseAway:
            return False
        for ticket, name in lost.items():
            self._tickets.revoke(name, ticket)
        self._read_at = begun
        if lost:
            self.release_soon(lost)
        return True
