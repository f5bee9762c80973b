"""The one process behind `serve`. It owns the API processes, the worker and the runners."""

import asyncio
import logging
import os
import signal
import socket
import subprocess
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from enginesmith.catalog import Catalog
from enginesmith.catalog.database import DatabaseAway
from enginesmith.processes import describe_exit, spawn
from enginesmith.serving.api_hub import ApiHub
from enginesmith.serving.control_messages import (
    ApiTask,
    Demand,
    Done,
    HostStatus,
    Inspect,
    Pong,
    Question,
    Refresh,
    RouteChanges,
    ToSupervisor,
)
from enginesmith.serving.fleet import Fleet
from enginesmith.serving.frames import Channel
from enginesmith.serving.housekeeping import tidy
from enginesmith.serving.runner_process import RunnerSetup
from enginesmith.settings import Settings
from enginesmith.targets import Host

log = logging.getLogger(__name__)

Child = subprocess.Popen[bytes]

_TICK_SECONDS = 0.4
_TRAFFIC_SECONDS = 10.0
_TIDY_SECONDS = 60.0
_START_SECONDS = 120.0
_EXIT_SECONDS = 5.0


class Supervisor:
    def __init__(
        self,
        settings: Settings,
        host: Host,
        catalog: Catalog,
        listeners: list[socket.socket],
        scratch: Path,
    ) -> None:
        self._settings = settings
        self._host = host
        self._catalog = catalog
        self._listeners = listeners
        # Unnamed, so nothing is left in /dev/shm, and its size limit does not apply.
        self._shared_memory = os.memfd_create("enginesmith-tensors")
        os.ftruncate(self._shared_memory, len(listeners) * settings.shared_memory_mb * 2**20)
        self._hub = ApiHub()
        setup = RunnerSetup(settings, catalog.blobs.store, scratch, self._shared_memory)
        self._fleet = Fleet(setup, host, catalog, self._hub.last_used, self._hub.publish)
        self._children: set[Child] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._stopping = asyncio.Event()
        self._database_away = False

    async def run(self, api_module: str, start_worker: Callable[[], Child] | None) -> None:
        """Until SIGTERM or SIGINT, after which requests under way are answered."""
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._stopping.set)
        await self._fleet.refresh()
        keepers = [
            self._keep(f"API process {index}", partial(self._start_api, api_module, index))
            for index in range(len(self._listeners))
        ]
        if start_worker:
            keepers.append(self._keep("The build worker", partial(_at_once, start_worker)))
        keeping = [asyncio.create_task(keeper) for keeper in keepers]
        self._begin(self._announce())
        self._begin(self._every(_TICK_SECONDS, self._refresh))
        self._begin(self._every(_TICK_SECONDS, self._tick))
        self._begin(self._every(_TRAFFIC_SECONDS, self._save_traffic))
        self._begin(self._every(_TIDY_SECONDS, self._tidy))
        await self._stopping.wait()

        log.info("Stopping: answering the requests under way")
        await self._hub.synchronize()
        for listener in self._listeners:
            listener.close()
        for child in self._children:
            child.terminate()
        await asyncio.wait(keeping, timeout=self._settings.drain_seconds + _EXIT_SECONDS)
        for child in self._children:
            child.kill()
        for task in self._tasks:
            task.cancel()
        await self._save_traffic()
        await self._fleet.close(_EXIT_SECONDS)

    async def _keep(self, name: str, start: Callable[[], Awaitable[Child]]) -> None:
        """Start a child again whenever it ends, ever more slowly if it ends at once."""
        delay = 0.0
        while not self._stopping.is_set():
            started = time.monotonic()
            self._children.add(child := await start())
            while child.poll() is None:
                await asyncio.sleep(0.1)
            self._children.remove(child)
            if not self._stopping.is_set():
                log.warning("%s %s, and is started again", name, describe_exit(child.returncode))
                delay = min(2 * delay + 0.1, 30) if time.monotonic() - started < 10 else 0
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._stopping.wait(), delay)

    async def _start_api(self, module: str, index: int) -> Child:
        ours, theirs = socket.socketpair()
        channel = Channel(ToSupervisor, lambda message: self._hear(channel, message))
        await channel.open(ours)
        self._hub.channels.add(channel)
        channel.closed.add_done_callback(lambda _: self._hub.channels.discard(channel))
        channel.send(RouteChanges(dict(self._fleet.routes)))
        with theirs:
            descriptors = (self._listeners[index].fileno(), theirs.fileno(), self._shared_memory)
            task = ApiTask(self._settings, self._host, index, *descriptors)
            return spawn(module, task, pass_fds=descriptors)

    async def _announce(self) -> None:
        address, port = self._listeners[0].getsockname()[:2]
        while len(self._hub.channels) < len(self._listeners):
            await asyncio.sleep(0.05)
        if await self._hub.synchronize(_START_SECONDS):
            log.info("Serving on http://%s:%d", f"[{address}]" if ":" in address else address, port)

    def _hear(self, channel: Channel, message: ToSupervisor) -> None:
        if isinstance(message, Pong):
            self._hub.take_pong(message)
        elif isinstance(message, Demand):
            self._fleet.demand(message.build)
        else:
            self._begin(self._answer(channel, message))

    async def _answer(self, channel: Channel, question: Question) -> None:
        status = None
        if isinstance(question, Refresh):
            await self._refresh()
        elif not isinstance(question, Inspect):
            self._fleet.unload(question.model, question.version)
        await self._hub.synchronize()
        if isinstance(question, Inspect):
            engines, restarts = self._fleet.loaded_engines(), self._fleet.pool.restarts
            status = HostStatus(engines, self._hub.usage, dict(self._hub.replies), restarts)
        elif isinstance(question, Refresh) and question.save_traffic:
            await self._save_traffic()
        channel.send(Done(question.id, status))

    async def _refresh(self) -> None:
        try:
            await self._fleet.refresh()
        except DatabaseAway as error:
            if not self._database_away:
                log.warning("%s Models that are known go on serving.", error)
            self._database_away = True
        else:
            self._database_away = False

    async def _tick(self) -> None:
        self._fleet.tick()
        await self._hub.synchronize()

    async def _save_traffic(self) -> None:
        if traffic := self._hub.take_traffic():
            try:
                await asyncio.to_thread(self._catalog.traffic.add, traffic)
            except DatabaseAway:
                self._hub.return_traffic(traffic)

    async def _tidy(self) -> None:
        with suppress(DatabaseAway):
            await asyncio.to_thread(tidy, self._settings, self._catalog)

    async def _every(self, seconds: float, step: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                await step()
            except Exception:
                log.exception("A periodic step failed")
            await asyncio.sleep(seconds)

    def _begin(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


async def _at_once(start: Callable[[], Child]) -> Child:
    return start()
