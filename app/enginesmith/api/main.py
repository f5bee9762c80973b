"""One API process."""

import asyncio
import gc
import math
import resource
import socket
from concurrent.futures import ThreadPoolExecutor

import uvicorn
import uvloop

from enginesmith.api.app import create_app
from enginesmith.api.http.protocol import Protocol
from enginesmith.api.inference.supervisor_client import SupervisorClient
from enginesmith.api.services import Services
from enginesmith.catalog import Catalog
from enginesmith.ipc.control_messages import ApiTask
from enginesmith.system.logs import configure_logging
from enginesmith.system.processes import begin_child, keep_freed_memory

# Longer than a load balancer's usual 60, so that it is never we who close a connection in use.
_KEEP_ALIVE_SECONDS = 75
# Most of them wait for the database, and must not hold up those that work for an inference.
_THREADS = 64


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, link: SupervisorClient) -> None:
        super().__init__(config)
        self._link = link

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._link.draining = True
        await super().shutdown(sockets)


async def serve(task: ApiTask) -> None:
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
    link = SupervisorClient(task)
    app = create_app(Services(task.settings, task.host, Catalog(task.settings), link))
    config = uvicorn.Config(
        app,
        http=Protocol,
        ws="none",
        lifespan="off",
        interface="asgi3",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=socket.SOMAXCONN,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=math.ceil(task.settings.drain_seconds),
    )
    config.load()
    gc.freeze()  # Or a full collection would pause requests for tens of milliseconds.
    following = await link.open()
    serving = asyncio.create_task(
        _Server(config, link).serve([socket.socket(fileno=task.listener_fd)])
    )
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


if __name__ == "__main__":
    main()
