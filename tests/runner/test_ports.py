"""Answers that an API process has yet to read."""

import secrets
import socket
from contextlib import suppress
from types import SimpleNamespace

import pytest

from enginesmith.ipc.runner_messages import Reply, Request
from enginesmith.runner import ports
from enginesmith.system.frames import frame
from enginesmith.system.settings import Settings
from tests.runner.stand_in import signature


class LargeAnswers:
    """A scheduler that gives 20 MiB at each turn."""

    def __init__(self):
        self.waiting, self.is_copying = [], True

    def add(self, request, _inputs, answer):
        self.waiting.append((request.id, answer))

    def advance(self):
        for number, answer in self.waiting[:1]:
            answer(Reply(number, [], [bytes(20 * 2**20)], "", 1, 0, 0, leads=True))
        del self.waiting[:1]

    def finish_copies(self):
        self.is_copying = False


@pytest.mark.parametrize("relief", ["reads", "hangs up", "hangs"])
def test_an_engine_waits_while_its_answers_pile_up(relief, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(ports, "time", clock)
    task = SimpleNamespace(slot=0, signature=signature(), address=f"\0{secrets.token_hex(12)}")
    scheduler, poller = LargeAnswers(), ports.Poller()
    port = ports.Port(task, Settings(), scheduler, None, None, poller, {})

    def left_after_turns():
        for _ in range(8):
            poller.poll(0)
            port.advance()
        return len(scheduler.waiting)

    with socket.socket(socket.AF_UNIX) as api:
        api.connect(task.address)
        for number in range(6):
            api.sendall(frame([Request(number, ((1, 2),), (bytes(8),), ("y",), None, 1, 0, 9)]))
        assert 3 <= (left := left_after_turns()) <= 4
        if relief == "reads":
            for _ in range(10_000):
                with suppress(BlockingIOError):
                    api.recv(2**22, socket.MSG_DONTWAIT)
                if not left_after_turns():
                    break
            assert not scheduler.waiting
        elif relief == "hangs":
            clock.monotonic = lambda: 2
            assert left_after_turns() == left - 1
    assert left_after_turns() == 0
    assert scheduler.is_copying == (relief == "reads")
    port.close()
