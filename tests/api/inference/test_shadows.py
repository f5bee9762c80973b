"""A shadow's copies give way to real requests."""

import asyncio
from types import SimpleNamespace

from enginesmith.api.inference.shadows import MOST_COPIES, Shadows


def test_a_slow_shadow_gets_only_a_few_copies_at_once():
    async def scenario():
        shadows, answered = Shadows(), asyncio.Event()
        started = [shadows.start(answered.wait) for _ in range(MOST_COPIES + 2)]
        assert started == [True] * MOST_COPIES + [False] * 2
        answered.set()
        await asyncio.sleep(0.01)
        assert shadows.start(answered.wait)

    asyncio.run(scenario())


def test_copies_are_dropped_while_real_requests_queue(monkeypatch):
    monkeypatch.setattr("enginesmith.api.inference.shadows._PAUSE_SECONDS", 3600)

    async def scenario():
        shadows = Shadows()
        shadows.note_answer(SimpleNamespace(queue_seconds=0.5, compute_seconds=0.5))
        assert shadows.start(lambda: asyncio.sleep(0))
        shadows.note_answer(SimpleNamespace(queue_seconds=0.5, compute_seconds=0.01))
        assert not shadows.start(lambda: asyncio.sleep(0))

    asyncio.run(scenario())
