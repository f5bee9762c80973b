"""Sees to it that a step runs on its own sequence's newest state, or not at all."""

import hashlib
from collections.abc import Awaitable, Callable
from typing import TypeVar

from enginesmith.core.errors import Overloaded, as_service_error
from enginesmith.core.keys import CALLER
from enginesmith.ipc.runner_messages import Step
from enginesmith.ipc.tickets import NAME_BYTES, Tickets

T = TypeVar("T")


class SequenceGuard:
    def __init__(self, tickets: Tickets) -> None:
        self._tickets = tickets

    async def take_step(
        self, model: str, step: Step, deadline: float, answer: Callable[[], Awaitable[T]]
    ) -> T:
        """Gives the step its ticket, answers it, and then keeps the sequence or ends it."""
        step.name = _name_of(model, step.sequence_id)
        goes_on = False
        try:
            if step.starts:
                step.ticket = self._tickets.draw(step.name)
            elif entry := self._tickets.find(step.name):
                step.ticket, step.replica = entry.ticket, entry.replica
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
                self._tickets.revoke(step.name, step.ticket)

    def end(self, model: str, sequence_id: str) -> None:
        """Ends the caller's sequence, if it is open on this host."""
        if entry := self._tickets.find(_name_of(model, sequence_id)):
            self._tickets.revoke(entry.name, entry.ticket)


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
