"""Polling starts only for short runs, and stops by itself."""

import asyncio
import os

import pytest

from enginesmith.api.inference.busy_poll import BusyPoll


@pytest.mark.parametrize(
    ("limit", "expected", "polls"), [(0.01, 0.001, True), (0.01, 0.5, False), (0, 0, False)]
)
def test_polling(monkeypatch, limit, expected, polls):
    now, turns = [0.0], []
    monkeypatch.setattr("enginesmith.api.inference.busy_poll.monotonic", lambda: now[0])
    monkeypatch.setattr(os, "sched_yield", lambda: turns.append(now[0]))

    async def wait():
        BusyPoll(limit).extend(expected)
        for now[0] in (0.0, 0.005, 0.02, 0.03):
            await asyncio.sleep(0)

    asyncio.run(wait())
    assert turns == ([0.0, 0.005] if polls else [])
