"""Sees to it that a step runs on its own sequence's newest state, or not at all."""

import asyncio
import hashlib
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar
from weakref import WeakValueDictionary

from enginesmith.api.inference.other_hosts import OtherHosts
from enginesmith.catalog.database import DatabaseAway
from enginesmith.catalog.sequence_claims import SequenceClaims
from enginesmith.core.errors import Conflict, Overloaded, as_service_error, deadline_passed
from enginesmith.core.keys import CALLER
from enginesmith.ipc.runner_messages import Step
from enginesmith.ipc.tickets import NAME_BYTES, NO_TICKET, Tickets

T = TypeVar("T")


class SequenceGuard:
    def __init__(self, tickets: Tickets) -> None:
        self._tickets = tickets
        self._other_hosts: OtherHosts | None = None
        # By name. They keep a sequence's steps in order while these wait for the database.
        self._turns: WeakValueDictionary[bytes, asyncio.Lock] = WeakValueDictionary()

    def heed_other_hosts(self, claims: SequenceClaims) -> None:
        """Makes the guard allow for a sequence's requests reaching other hosts too."""
        self._other_hosts = OtherHosts(claims, self._tickets)

    async def take_step(
        self, model: str, step: Step, deadline: float, answer: Callable[[], Awaitable[T]]
    ) -> T:
        """Gives the step its ticket, answers it, and then keeps the sequence or ends it."""
        step.name = _name_of(model, step.sequence_id)
        goes_on = False
        try:
            if self._other_hosts:
                await self._admit_among(self._other_hosts, step, deadline)
            else:
                self._give_ticket(step)
            try:
                reply = await answer()
            except Exception as error:
                goes_on = _may_be_sent_again(step, error)
                raise
            goes_on = not step.ends
            return reply
        finally:
            if goes_on:
                self._tickets.note_use(step.name, step.ticket, step.replica)
            else:
                self._revoke(step.name, step.ticket)

    def end(self, model: str, sequence_id: str) -> None:
        """Ends the caller's sequence, if it is open on this host."""
        if entry := self._tickets.find(_name_of(model, sequence_id)):
            self._revoke(entry.name, entry.ticket)

    def _give_ticket(self, step: Step) -> None:
        if step.starts:
            step.ticket = self._tickets.draw(step.name)
        elif entry := self._tickets.find(step.name):
            step.ticket, step.replica = entry.ticket, entry.replica

    async def _admit_among(self, hosts: OtherHosts, step: Step, deadline: float) -> None:
        """Gives the step its ticket, and makes sure that no other host holds its sequence."""
        turn = self._turns.setdefault(step.name, asyncio.Lock())
        try:
            async with asyncio.timeout(deadline - time.monotonic()), turn:
                is_informed = step.starts or await hosts.catch_up()
                self._give_ticket(step)
                if not is_informed:
                    raise _hosts_unknown()
                if step.starts:
                    await hosts.take(step.name, step.ticket)
                # A sequence that misses a step here must not go on where its state is.
                elif step.ticket == NO_TICKET and await hosts.take(step.name, None):
                    raise _was_elsewhere()
        except DatabaseAway:
            raise _hosts_unknown() from None
        except TimeoutError:
            raise deadline_passed() from None

    def _revoke(self, name: bytes, ticket: int) -> None:
        if ticket != NO_TICKET:
            self._tickets.revoke(name, ticket)
            if self._other_hosts:
                self._other_hosts.release_soon([ticket])


def _name_of(model: str, sequence_id: str) -> bytes:
    """Names a sequence. Each key has its own ids, and an id is one sequence in all versions."""
    parts = repr((CALLER.get().digest, model, sequence_id))
    return hashlib.blake2b(parts.encode(), digest_size=NAME_BYTES).digest()


def _may_be_sent_again(step: Step, error: Exception) -> bool:
    """Tells whether the step was refused with no effect, so that its sequence can go on."""
    refusal = as_service_error(error)
    if step.starts or step.has_run or refusal.status >= 500 or refusal.code == "sequence_lost":
        return False
    # Whoever sent the last step has finished, unless the reply says to try again.
    return not step.ends or isinstance(refusal, Overloaded)


def _was_elsewhere() -> Conflict:
    return Conflict(
        "This sequence's state was on another host. Start it again with sequence_start, and send "
        "all its requests to one host, as on one connection or gRPC stream.",
        "sequence_lost",
    )


def _hosts_unknown() -> DatabaseAway:
    return DatabaseAway(
        "The database is not available, so this host cannot tell whether another has taken this "
        "sequence over. Start it again later. If all requests with one sequence_id always reach "
        "the same host, set ENGINESMITH_SEQUENCES_STAY_ON_HOST=true: they then need no database."
    )
