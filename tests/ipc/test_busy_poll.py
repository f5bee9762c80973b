"""Polling starts only for short runs, and stops by itself."""

import asyncio
import os
from unittest.mock import Mock

import pytest

from enginesmith.ipc.busy_poll import BusyPoll


@pytest.mark.parametrize(
    ("limit", "expected", "polls"), [(0.01, 0.001, True), (0.01, 0.5, False), (0, 0, False)]
)
def test_polling(monkeypatch, limit, expected, polls):
    now, turns = [0.0], []
    monkeypatch.setattr("enginesmith.ipc.busy_poll.monotonic", lambda: now[0])
    monkeypatch.setattr(os, "sched_yield", lambda: turns.append(now[0]))

    async def wait():
        BusyPoll(limit).extend(expected, Mock())
        for now[0] in (0.0, 0.005, 0.02, 0.03):
            await asyncio.sleep(0)

    asyncio.run(wait())
    assert turns == ([0.0, 0.005] if polls else [])


def test_only_a_runner_that_may_sleep_is_woken_and_only_once(monkeypatch):
    now, runner, poll = [0.0], Mock(), BusyPoll(0.01)
    monkeypatch.setattr("enginesmith.ipc.busy_poll.monotonic", lambda: now[0])

    async def messages_at(*moments):
        poll.extend(0.001, runner)
        counts = []
        for now[0] in moments:
            await asyncio.sleep(0)
            poll.wake_runner()
            counts.append(runner.send.call_count)
        return counts

    assert asyncio.run(messages_at(0.005, 0.02, 0.03)) == [0, 1, 1]
    runner.send.assert_called_with([])
