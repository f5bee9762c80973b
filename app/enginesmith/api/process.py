"""One API process."""

import asyncio
import gc
import resource
import socket

import uvicorn
import uvloop

from enginesmith.api.app import create_app
from enginesmith.api.http_protocol import Protocol
from enginesmith.api.services import Services
from enginesmith.catalog import Catalog
from enginesmith.logs import configure_logging
from enginesmith.processes import begin_child, keep_freed_memory
from enginesmith.serving.control_messages import ApiTask
from enginesmith.serving.host_link import HostLink

# Longer than a load balancer's usual 60, so that it is never we who close a connection in use.
_KEEP_ALIVE_SECONDS = 75


async def serve(task: ApiTask) -> None:
    link = HostLink(task)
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
        timeout_graceful_shutdown=int(task.settings.drain_seconds),
    )
    config.load()
    gc.freeze()  # Or a full collection would pause requests for tens of milliseconds.
    following = await link.open()
    serving = asyncio.create_task(
        uvicorn.Server(config).serve([socket.socket(fileno=task.listener_fd)])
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
