"""The state that an engine's sequences keep between their requests."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from enginesmith.core.signature import Signature
from enginesmith.core.tensor_bytes import from_bytes
from enginesmith.core.tensors import Arrays
from enginesmith.ipc.runner_messages import Failure, Reply, Request
from enginesmith.ipc.tickets import NO_TICKET
from enginesmith.system.settings import Settings

Answer = Callable[[Reply | Failure], None]


@dataclass
class _Sequence:
    # None before its start, and after its end or a failure.
    state: Arrays | None = None
    # That of the start from which the state comes.
    ticket: int = NO_TICKET
    is_running: bool = False
    waiting: deque[tuple[Request, Arrays, Answer]] = field(default_factory=deque)
    last_used: float = 0.0


class Sequences:
    """Gives the scheduler one step of each sequence at a time. Those steps share batches."""

    def __init__(
        self,
        signature: Signature,
        settings: Settings,
        run: Callable[[Request, Arrays, Answer], None],
    ) -> None:
        self._states = signature.states
        self._dtypes = {spec.name: spec.dtype for spec in signature.inputs}
        self._settings = settings
        self._run = run
        # The longest idle first.
        self._open: dict[bytes, _Sequence] = {}

    def add(self, request: Request, inputs: Arrays, answer: Answer) -> None:
        assert request.step is not None
        name = request.step.name
        self.expire()
        is_full = len(self._open) >= self._settings.max_sequences
        if is_full and request.step.starts and name not in self._open:
            answer(Failure(request.id, "sequences_full"))
            return
        self._open.setdefault(name, _Sequence()).waiting.append((request, inputs, answer))
        self._advance(name)

    def expire(self) -> None:
        oldest, expired = time.monotonic() - self._settings.sequence_idle_seconds, []
        for name, sequence in self._open.items():
            if sequence.last_used > oldest:
                break
            expired += [] if sequence.is_running else [name]
        for name in expired:
            del self._open[name]

    def _advance(self, name: bytes) -> None:
        sequence = self._open.pop(name)
        while sequence.waiting and not sequence.is_running:
            request, inputs, answer = sequence.waiting.popleft()
            if failure := _give_state(sequence, request, inputs):
                answer(failure)
            else:
                sequence.is_running = True
                request.outputs += tuple(self._states.values())
                self._run(request, inputs, partial(self._keep_state, name, request, answer))
        if sequence.is_running or sequence.state is not None:
            self._open[name], sequence.last_used = sequence, time.monotonic()

    def _keep_state(
        self, name: bytes, request: Request, answer: Answer, reply: Reply | Failure
    ) -> None:
        """Keeps a step's state, and answers it. A failed or abandoned step ends the sequence."""
        assert request.step is not None
        sequence, count = self._open[name], len(self._states)
        sequence.is_running, sequence.state = False, None
        if isinstance(reply, Reply):
            made = zip(self._states, reply.shapes[-count:], reply.data[-count:], strict=True)
            del reply.shapes[-count:], reply.data[-count:]
            if not request.step.ends and request.deadline > time.monotonic():
                sequence.state = {
                    state: from_bytes(shape, self._dtypes[state], data)
                    for state, shape, data in made
                    if isinstance(data, bytes)
                }
        answer(reply)
        self._advance(name)


def _give_state(sequence: _Sequence, request: Request, inputs: Arrays) -> Failure | None:
    """Adds the sequence's state to a step's inputs, or tells why it cannot."""
    assert request.step is not None
    if request.step.starts:
        sequence.ticket = request.step.ticket
        return None
    if sequence.state is None or sequence.ticket != request.step.ticket:
        sequence.state = None
        return Failure(request.id, "sequence_lost")
    for name, array in sequence.state.items():
        if array.shape != inputs[name].shape:
            shapes = f"is {list(array.shape)}, and they need {list(inputs[name].shape)}"
            return Failure(request.id, "inputs", f"the sequence's state '{name}' {shapes}.")
    inputs |= sequence.state
    return None
