"""Heavy work takes turns, stops with its request, and holds up no other model."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from enginesmith.system.threads import TURNS, WORKING_FOR, give_way, off_loop
from tests.support.service import PATIENCE, unique_name


def run(test):
    """On a thread, as a browser's tests may have left a loop on this one."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(asyncio.run, asyncio.wait_for(test(), PATIENCE)).result()


def start(model, work):
    async def request():
        WORKING_FOR.set(model)
        return await off_loop(work)

    return asyncio.create_task(request())


async def until(condition):
    for _ in iter(condition, True):
        await asyncio.sleep(0.001)


def test_work_that_never_gives_way_holds_up_only_its_own_model():
    async def test():
        model, begun, release = unique_name(), [], threading.Event()
        stuck = [start(model, lambda: (begun.append(1), release.wait(PATIENCE))) for _ in range(99)]
        await until(lambda: len(begun) == TURNS)
        assert await start(unique_name(), lambda: "another model") == "another model"
        assert await asyncio.to_thread(lambda: "the database") == "the database"
        for task in stuck:
            task.cancel()
        await asyncio.wait(stuck)
        release.set()
        await start(model, give_way)
        assert len(begun) == TURNS  # Those that were cancelled while they waited never ran.

    run(test)


def test_long_work_lets_short_work_pass_and_stops_when_cancelled():
    begun, ended, is_over = [], [], threading.Event()

    def endless():
        begun.append(1)
        try:
            while not is_over.wait(0.001):
                give_way()
        finally:
            ended.append(1)

    async def test():
        model = unique_name()
        long = [start(model, endless) for _ in range(2 * TURNS)]
        await until(lambda: len(begun) == len(long))
        assert await start(model, lambda: len(ended)) == 0
        for task in long:
            task.cancel()
        await until(lambda: len(ended) == len(long))

    try:
        run(test)
    finally:
        is_over.set()


def test_work_that_fails_gives_back_its_turn():
    async def test():
        model = unique_name()
        for _ in range(TURNS + 1):
            with pytest.raises(ZeroDivisionError):
                await start(model, lambda: 1 / 0)

    run(test)
