"""The process that runs one pipeline. To the supervisor, it is a runner with one engine."""

import asyncio
import logging
import mmap
import os
import socket
import sys
import zipfile
from collections.abc import Coroutine
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import uvloop

from enginesmith.core.pipelines import CODE_FILE
from enginesmith.ipc.busy_poll import BusyPoll
from enginesmith.ipc.channel import Channel, is_from_this_user
from enginesmith.ipc.journal import IDLE, SEVERAL, open_journal
from enginesmith.ipc.runner_messages import (
    HEARTBEAT_SECONDS,
    Alive,
    Load,
    Loaded,
    LoadFailed,
    Retire,
    RunnerTask,
    Unloaded,
)
from enginesmith.pipeline.connection import Connection, ConnectionSetup
from enginesmith.pipeline.limits import Limits, leave_for_memory
from enginesmith.pipeline.source import Source, Unusable, load_source
from enginesmith.system.logs import configure_logging
from enginesmith.system.processes import (
    become_expendable,
    begin_child,
    collect_rarely,
    keep_freed_memory,
)

log = logging.getLogger("enginesmith.pipeline.main")


class _Process:
    def __init__(self, task: RunnerTask) -> None:
        self._task = task
        shared = mmap.mmap(task.shared_memory_fd, 0)
        # Loans do not wait for a forked process, so its arrays would come to show other requests.
        shared.madvise(mmap.MADV_DONTFORK)
        self._memory = np.frombuffer(shared, np.uint8)
        os.close(task.shared_memory_fd)
        self._journal = open_journal(task.journal_fd)
        os.close(task.journal_fd)
        # Or a program that the pipeline starts would hide this process's end from the supervisor.
        os.set_inheritable(task.control_fd, False)
        self._limits = Limits(task.settings)
        self._runs: set[asyncio.Task[None]] = set()
        self._orders: asyncio.Queue[Any] = asyncio.Queue()
        self._connections: list[Connection] = []
        self._retirement: Retire | None = None

    async def first_order(self) -> Load:
        loop = asyncio.get_running_loop()
        loop.set_default_executor(self._limits.threads)
        loop.set_exception_handler(_handle_stray_error)
        self._control = Channel(Load | Retire, self._orders.put_nowait)
        await self._control.open(socket.socket(fileno=self._task.control_fd))
        load: Load = await self._orders.get()
        return load

    async def refuse(self, load: Load, unusable: Unusable) -> None:
        log.error("The pipeline cannot be loaded", exc_info=unusable.__cause__)
        self._control.send(LoadFailed(load.slot, str(unusable)))
        await self._control.closed

    async def serve(self, load: Load, source: Source) -> None:
        """Serves until the supervisor ends this process."""
        collect_rarely()
        listener = socket.create_server(load.address, family=socket.AF_UNIX)
        busy_poll = BusyPoll(self._task.settings.busy_poll_ms / 1000)
        start_run = partial(self._start_run, load.slot)
        setup = ConnectionSetup(
            source, self._memory, self._limits, busy_poll, start_run, self._leave_if_done
        )
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._accept(listener, setup))
            self._control.send(Loaded(load.slot, self._limits.check(), [], None))
            tasks.create_task(self._send_heartbeats(load.slot))
            self._retirement = await self._orders.get()
            self._leave_if_done()

    async def _accept(self, listener: socket.socket, setup: ConnectionSetup) -> None:
        listener.setblocking(False)
        while True:
            connected, _ = await asyncio.get_running_loop().sock_accept(listener)
            if not is_from_this_user(connected):
                connected.close()
                continue
            self._connections.append(connection := Connection(setup))
            await connection.channel.open(connected)

    def _start_run(self, slot: int, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        """Starts a request, and notes that in the journal.

        After a crash that a request may have caused, the supervisor restarts this with no delay.
        """

        def end(run: "asyncio.Task[None]") -> None:
            self._runs.remove(run)
            if not self._runs:
                self._journal[slot] = IDLE

        self._journal[slot] = SEVERAL
        self._runs.add(run := asyncio.create_task(work))
        run.add_done_callback(end)
        return run

    async def _send_heartbeats(self, slot: int) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            self._control.send(Alive({slot: self._limits.check()}))

    def _leave_if_done(self) -> None:
        if self._retirement and all(one.has_said_farewell for one in self._connections):
            self._control.send(Unloaded(self._retirement.slot))


def _load(load: Load) -> Source:
    assert load.signature.pipeline is not None
    with zipfile.ZipFile(load.engine) as archive:
        archive.extractall()
    return load_source(Path(CODE_FILE).resolve(), load.signature.pipeline.uses)


def _handle_stray_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    if isinstance(context.get("exception"), MemoryError):
        leave_for_memory()
    loop.default_exception_handler(context)


def main() -> None:
    task = begin_child(RunnerTask)
    configure_logging(task.settings, f"pipeline {task.name}")
    keep_freed_memory()
    become_expendable()
    sys.stdout = sys.stderr  # So what the pipeline prints reaches the log at once.
    os.chdir(os.environ["TMPDIR"])
    process, loop = _Process(task), uvloop.new_event_loop()
    load = loop.run_until_complete(process.first_order())
    try:
        source = _load(load)  # Outside the event loop, as it was in its build.
    except Unusable as unusable:
        loop.run_until_complete(process.refuse(load, unusable))
        return
    serving = loop.create_task(process.serve(load, source))
    while not serving.done():
        # These stop the loop if a task raises them. Whoever awaits that task gets them too.
        with suppress(SystemExit, KeyboardInterrupt):
            loop.run_until_complete(serving)
