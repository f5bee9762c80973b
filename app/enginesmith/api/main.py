"""One API process."""

import asyncio
import gc
import resource
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import uvloop

from enginesmith.api.app import create_app
from enginesmith.api.http.server import HttpServer
from enginesmith.api.inference.supervisor_client import SupervisorClient
from enginesmith.api.services import Services
from enginesmith.catalog import Catalog
from enginesmith.catalog.sequence_claims import SequenceClaims
from enginesmith.ipc.control_messages import ApiTask
from enginesmith.system.logs import configure_logging
from enginesmith.system.processes import begin_child, keep_freed_memory

# These wait for the database and for files. An inference's work has threads of its own.
_THREADS = 64
# Requests leave no garbage, and a few dozen under way would pass the default of 700 all the time.
_YOUNG_OBJECTS = 20_000


async def serve(task: ApiTask) -> None:
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
    catalog = Catalog(task.settings)
    link = SupervisorClient(task, catalog.blobs.store)
    if task.claimant:
        link.sequences.heed_other_hosts(SequenceClaims(catalog.database, task.claimant))
    app = create_app(services := Services(task.settings, task.host, catalog, link))
    server = HttpServer(app, task.settings, link.reply_budget)
    stopping = asyncio.Event()

    def stop() -> None:
        link.draining = server.should_exit = True
        stopping.set()

    grpc = None
    if task.grpc_address:
        from enginesmith.api.grpc.server import GrpcServer

        grpc = GrpcServer(services)
    gc.freeze()  # Or a full collection would pause requests for tens of milliseconds.
    gc.set_threshold(_YOUNG_OBJECTS)
    following = await link.open()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop)
    servers = []
    if grpc and task.grpc_address:
        await grpc.start(task.grpc_address)
        servers.append(grpc.stop_after(stopping))
    servers.append(server.serve_on(socket.socket(fileno=task.listener_fd)))
    serving: asyncio.Future[Any] = asyncio.gather(*servers)
    # Stale routes would give wrong answers, so this process ends if it cannot follow them.
    ended, _ = await asyncio.wait([following, serving], return_when=asyncio.FIRST_COMPLETED)
    ended.pop().result()


def main() -> None:
    task = begin_child(ApiTask)
    configure_logging(task.settings, f"api {task.index}")
    keep_freed_memory()
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    uvloop.run(serve(task))
