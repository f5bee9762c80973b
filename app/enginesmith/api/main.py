"""One API process."""

import asyncio
import resource
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import uvloop

from enginesmith import __version__
from enginesmith.api.app import create_app
from enginesmith.api.budget import MemoryBudget
from enginesmith.api.counts import Counts
from enginesmith.api.http.server import HttpServer
from enginesmith.api.inference.pipeline_examples import examine
from enginesmith.api.inference.route_table import RouteTable
from enginesmith.api.inference.sequence_guard import SequenceGuard
from enginesmith.api.inference.supervisor_client import SupervisorClient
from enginesmith.api.request_log import RequestLog
from enginesmith.api.services import Services
from enginesmith.catalog import Catalog
from enginesmith.catalog.sequence_claims import SequenceClaims
from enginesmith.core.keys import Key
from enginesmith.ipc.control_messages import ApiTask
from enginesmith.ipc.shared_memory import Arena
from enginesmith.ipc.tickets import Tickets
from enginesmith.system.logs import configure_logging
from enginesmith.system.processes import begin_child, collect_rarely, keep_freed_memory
from enginesmith.system.traces import open_traces

# These wait for the database and for files. An inference's work has threads of its own.
_THREADS = 64


async def serve(task: ApiTask) -> None:
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
    services = _services_for(task)
    server = HttpServer(create_app(services), task.settings, services.reply_budget)

    def stop() -> None:
        server.should_exit = True
        services.stopping.set()

    grpc = None
    if task.grpc_address:
        from enginesmith.api.grpc.server import GrpcServer

        grpc = GrpcServer(services)
    collect_rarely()
    following = await services.supervisor.open(partial(examine, services))
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop)
    servers = []
    if grpc and task.grpc_address:
        await grpc.start(task.grpc_address)
        servers.append(grpc.stop_after(services.stopping))
    servers.append(server.serve_on(socket.socket(fileno=task.listener_fd)))
    serving: asyncio.Future[Any] = asyncio.gather(*servers)
    # Stale routes would give wrong answers, so this process ends if it cannot follow them.
    ended, _ = await asyncio.wait([following, serving], return_when=asyncio.FIRST_COMPLETED)
    if traces := services.request_log.traces:
        traces.close()
    ended.pop().result()


def _services_for(task: ApiTask) -> Services:
    settings, catalog, counts = task.settings, Catalog(task.settings), Counts()
    size = settings.shared_memory_mb * 2**20
    arena = Arena(task.shared_memory_fd, task.index * size, size)
    routes = RouteTable(settings, arena, catalog.blobs.store)
    keys: dict[str, Key] = {}
    sequences = SequenceGuard(Tickets(task.tickets_fd))
    if task.claimant:
        sequences.heed_other_hosts(SequenceClaims(catalog.database, task.claimant))
    return Services(
        settings=settings,
        host=task.host,
        catalog=catalog,
        supervisor=SupervisorClient(task, routes, keys, counts),
        routes=routes,
        keys=keys,
        counts=counts,
        request_log=RequestLog(settings, routes, counts, open_traces(__version__)),
        arena=arena,
        request_budget=MemoryBudget(settings.max_queue_bytes, "request data"),
        reply_budget=MemoryBudget(settings.max_queue_bytes, "unread replies"),
        sequences=sequences,
    )


def main() -> None:
    task = begin_child(ApiTask)
    configure_logging(task.settings, f"api {task.index}")
    keep_freed_memory()
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    uvloop.run(serve(task))
