"""The one process behind `serve`. It owns the API processes, the worker and the runners."""

import asyncio
import logging
import math
import os
import secrets
import signal
import socket
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from enginesmith.catalog import Catalog
from enginesmith.catalog.database import Database, DatabaseAway
from enginesmith.catalog.sequence_claims import SequenceClaims
from enginesmith.core.targets import Host
from enginesmith.ipc.channel import Channel
from enginesmith.ipc.control_messages import (
    ApiTask,
    Demand,
    Done,
    Examined,
    HostStatus,
    Inspect,
    ListRequests,
    Pong,
    Question,
    Refresh,
    ToSupervisor,
    Unload,
)
from enginesmith.ipc.tickets import Tickets
from enginesmith.supervisor.api_processes import ApiProcesses
from enginesmith.supervisor.canaries import CanaryWatch
from enginesmith.supervisor.children import Process, keep_running
from enginesmith.supervisor.housekeeping import release_abandoned_sequences, tidy
from enginesmith.supervisor.listeners import address_of
from enginesmith.supervisor.reconciler import Reconciler
from enginesmith.supervisor.runner_process import RunnerSetup
from enginesmith.supervisor.watchdog import Watchdog
from enginesmith.system.periodic import every
from enginesmith.system.processes import memory_file, spawn
from enginesmith.system.settings import Settings

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.4
_RECOVERY_SECONDS = 2.0
_TRAFFIC_SECONDS = 10.0
_TIDY_SECONDS = 60.0
_START_SECONDS = 120.0
_STARTS_BEFORE_SERVING = 3
_EXIT_SECONDS = 5.0
# An API process that computes may be silent for this many times `stall_seconds`.
_BUSY_STALLS = 10
# An idle worker may take this long to use the least CPU time that the kernel reports.
_IDLE_WORKER_SECONDS = 20.0


class Supervisor:
    def __init__(
        self,
        settings: Settings,
        host: Host,
        catalog: Catalog,
        listeners: list[socket.socket],
        scratch: Path,
        grpc_port: socket.socket | None = None,
    ) -> None:
        self._settings = settings
        self._host = host
        self._catalog = catalog
        self._listeners = listeners
        self._grpc_address = address_of(grpc_port) if grpc_port else None
        # Unnamed, so nothing is left in /dev/shm, and its size limit does not apply.
        self._shared_memory = memory_file("enginesmith-tensors")
        os.ftruncate(self._shared_memory, len(listeners) * settings.shared_memory_mb * 2**20)
        self._tickets = _open_tickets(catalog.database)
        needs_claims = catalog.database.is_postgres and not settings.sequences_stay_on_host
        self._claimant = secrets.token_hex(16) if needs_claims else None
        self._apis = ApiProcesses()
        setup = RunnerSetup(
            settings,
            catalog.blobs.store,
            scratch,
            self._shared_memory,
            self._apis.announce,
            self._apis.examine,
        )
        self._reconciler = Reconciler(
            setup, host, catalog, self._apis.last_request, self._apis.publish
        )
        self._canaries = CanaryWatch()
        self._tasks: set[asyncio.Task[None]] = set()
        self._stopping = asyncio.Event()
        self._reading_keys = asyncio.Lock()
        self._database_away = False
        self._starts_left: float = _STARTS_BEFORE_SERVING * len(listeners)

    async def run(self, api_module: str, start_worker: Callable[[], Process] | None) -> None:
        """Serves until SIGTERM or SIGINT, after which requests under way are answered."""
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._stopping.set)
        await self._read_catalog()
        starts = {
            f"API process {index}": partial(self._start_api, api_module, index)
            for index in range(len(self._listeners))
        }
        if start_worker:
            starts["The build worker"] = partial(self._start_worker, start_worker)
        children = [
            self._begin(keep_running(name, start, self._stopping)) for name, start in starts.items()
        ]
        self._begin(self._announce())
        self._begin(every(_TICK_SECONDS, self._refresh))
        self._begin(every(_TICK_SECONDS, self._tick))
        self._begin(every(_RECOVERY_SECONDS, self._recover_builds))
        self._begin(every(_TRAFFIC_SECONDS, self._save_traffic))
        self._begin(every(_TIDY_SECONDS, self._tidy))
        await self._stopping.wait()

        log.info("Stopping: answering the requests under way")
        for listener in self._listeners:
            listener.close()
        await self._apis.synchronize()
        await asyncio.wait(children, timeout=self._settings.drain_seconds + _EXIT_SECONDS)
        for task in self._tasks:
            task.cancel()
        await self._reconciler.close(_EXIT_SECONDS)
        await self._save_traffic()
        if self._starts_left < 0:
            raise OSError("The API processes fail as they start. The log above tells why.")

    async def _start_api(self, module: str, index: int) -> tuple[Process, Watchdog]:
        def hear(message: ToSupervisor) -> None:
            watchdog.feed()
            self._hear(channel, message)

        self._starts_left -= 1
        if self._starts_left < 0:
            self._stopping.set()
        # It reuses its forerunner's shared memory, in which pipelines may still have arrays.
        self._reconciler.pool.replace_pipelines()
        ours, theirs = socket.socketpair()
        with theirs:
            channel = await Channel(ToSupervisor, hear).open(ours)
            if self._stopping.is_set():
                raise OSError("its listener is closed")
            listener = self._listeners[index].fileno()
            descriptors = (listener, theirs.fileno(), self._shared_memory, self._tickets)
            task = ApiTask(
                self._settings, self._host, index, *descriptors, self._grpc_address, self._claimant
            )
            child = spawn(module, task, pass_fds=descriptors)
        stall_seconds = self._settings.stall_seconds
        watchdog = Watchdog(child.pid, stall_seconds, _BUSY_STALLS * stall_seconds)
        self._apis.add(channel, self._reconciler.routes)
        return child, watchdog

    async def _start_worker(self, start: Callable[[], Process]) -> tuple[Process, Watchdog]:
        """Starts the build worker, with its watchdog.

        It sends no heartbeat, but never goes a whole lease without using a CPU.
        """
        child, settings = start(), self._settings
        seconds = max(settings.stall_seconds, settings.build_lease_seconds, _IDLE_WORKER_SECONDS)
        return child, Watchdog(child.pid, seconds)

    async def _announce(self) -> None:
        address = address_of(self._listeners[0])
        while not (
            len(self._apis.channels) == len(self._listeners)
            and await self._apis.synchronize(_START_SECONDS)
        ):
            await asyncio.sleep(0.05)
        self._starts_left = math.inf
        if self._grpc_address:
            log.info("Serving gRPC on %s", self._grpc_address)
        log.info("Serving on %s://%s", "https" if self._settings.ssl_certfile else "http", address)

    def _hear(self, channel: Channel, message: ToSupervisor) -> None:
        if isinstance(message, Pong):
            self._apis.take_pong(message)
        elif isinstance(message, Examined):
            self._apis.take_verdict(message)
        elif isinstance(message, Demand):
            self._begin(self._demand(message))
        else:
            self._begin(self._answer(channel, message))

    async def _demand(self, demand: Demand) -> None:
        # It may evict an engine, so learn first which were used a moment ago.
        await self._apis.synchronize(_TICK_SECONDS)
        if demand.insists or demand.build not in self._reconciler.unloaded_by_hand:
            self._reconciler.demand(demand.build, demand.evicts)

    async def _answer(self, channel: Channel, question: Question) -> None:
        done = Done(question.id)
        if isinstance(question, Refresh):
            await self._refresh()
        elif isinstance(question, Unload):
            self._reconciler.unload(question.model, question.version)
        await self._apis.synchronize()
        if isinstance(question, Inspect):
            engines, restarts = self._reconciler.loaded_engines(), self._reconciler.pool.restarts
            done.status = HostStatus(engines, self._apis.usage, dict(self._apis.replies), restarts)
        elif isinstance(question, ListRequests):
            done.requests = self._apis.recent.of(question.model)
        elif isinstance(question, Refresh) and question.save_traffic:
            await self._save_traffic()
        channel.send(done)

    async def _read_catalog(self) -> None:
        async with self._reading_keys:
            if (keys := await asyncio.to_thread(self._catalog.keys.read_if_changed)) is not None:
                self._apis.publish_keys(keys)
        await self._reconciler.refresh()

    async def _refresh(self) -> None:
        try:
            await self._read_catalog()
        except DatabaseAway as error:
            if not self._database_away:
                log.warning("%s Models that are known go on serving.", error)
            self._database_away = True
        else:
            if self._database_away:
                log.info("The database is back")
            self._database_away = False

    async def _tick(self) -> None:
        self._reconciler.tick()
        await self._apis.synchronize(_TICK_SECONDS)
        failing = self._canaries.failing(self._reconciler.routes, self._apis.usage)
        for name, reason in failing.items():
            log.warning("The canary of %s has ended. %s", name, reason)
            self._reconciler.end_canary(name, reason)

    async def _recover_builds(self) -> None:
        """Queues again the builds of lost workers.

        Workers do this too, but the one that was lost may have been the last.
        """
        with suppress(DatabaseAway):
            await asyncio.to_thread(self._catalog.queue.recover_lost)

    async def _save_traffic(self) -> None:
        if traffic := self._apis.take_traffic():
            try:
                await asyncio.to_thread(self._catalog.traffic.add, traffic)
            except DatabaseAway:
                self._apis.return_traffic(traffic)

    async def _tidy(self) -> None:
        with suppress(DatabaseAway):
            if self._claimant:
                claims = SequenceClaims(self._catalog.database, self._claimant)
                tickets = Tickets(self._tickets)
                await asyncio.to_thread(
                    release_abandoned_sequences, self._settings, claims, tickets
                )
            await asyncio.to_thread(tidy, self._settings, self._catalog)

    def _begin(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


def _open_tickets(database: Database) -> int:
    """Opens the file of the sequences' tickets. All hosts of one SQLite database share one."""
    if database.file is None:
        return memory_file("enginesmith-tickets")
    return os.open(f"{database.file.resolve()}-sequences", os.O_RDWR | os.O_CREAT, 0o600)
