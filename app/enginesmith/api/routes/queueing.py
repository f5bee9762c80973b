"""From options to a queued build, and from that to the reply."""

import asyncio
import logging
import time
from dataclasses import replace
from functools import partial

from fastapi import Request
from fastapi.responses import JSONResponse
from pydantic import TypeAdapter

from enginesmith.api.routes import schemas
from enginesmith.api.services import Services
from enginesmith.catalog.database import DatabaseAway
from enginesmith.catalog.records import BuildOrder, BuildRecord
from enginesmith.core.devices import serving_gpu_targets
from enginesmith.options.build import BuildOptions

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
# A wait ends early if for this long no worker could take the build, or the database was away.
_PATIENCE_SECONDS = 30.0

_ENCODER = TypeAdapter(schemas.Accepted)
_ENCODER.rebuild()  # Now, and not while inferences wait behind the first upload.


def order_for(services: Services, options: BuildOptions, staged: bool = False) -> BuildOrder:
    """Makes the order for a build. A host with a GPU asks for an engine that it can run itself."""
    own_targets = partial(serving_gpu_targets, services.host, services.settings.build_gpus)
    if options.backend == "auto":
        options = replace(options, backend="tensorrt" if own_targets("tensorrt") else "onnxruntime")
    if options.backend == "tensorrt":
        targets = own_targets("tensorrt")
    else:
        targets = own_targets("onnxruntime") if options.fallback else []
    wanted = targets[0] if targets else None
    return BuildOrder(options, wanted, warnings=services.host.warnings, staged=staged)


async def reply_for(
    services: Services, request: Request, build: BuildRecord, wait: bool, changed: bool = True
) -> JSONResponse:
    fields = {"build": build.id, "model": build.model, "version": build.version}
    log.info("Accepted a build", extra={"fields": fields})
    shown = await asyncio.to_thread(describe, services, build)
    await services.supervisor.refresh()
    status, problem = 202, {}
    if wait:
        shown = await _wait_for_end(services, request, shown)
    if wait and shown["state"] == "succeeded":
        await services.supervisor.settle(build.model, build.id)
        # A pipeline's examples run as it loads, and may have failed the build.
        shown = await asyncio.to_thread(read_build, services, build.id)
    if wait and shown["state"] == "succeeded":
        routes, status = services.routes.models.get(build.model), 201
        if routes and build.id in routes.failures:
            error = f"The engine was built, but does not serve. {routes.failures[build.id]}"
            status, problem = 422, {"error": error, "code": "load_failed"}
    elif wait and shown["state"] in ("failed", "cancelled"):
        await services.supervisor.refresh()
        status = 422
        problem = {
            "error": shown["error"] or "The build was cancelled.",
            "code": f"build_{shown['state']}",
        }
    routes = services.routes.models.get(build.model)
    route = routes.versions.get(build.version) if routes else None
    staged = shown["staged"] or bool(route and route.staged)
    body = schemas.Accepted(
        name=build.model, version=build.version, staged=staged, changed=changed, build=shown
    )
    status = status if changed or problem else 200
    location = f"{services.settings.root_path}/builds/{build.id}"
    encoded = _ENCODER.dump_python(body, mode="json")
    return JSONResponse(problem | encoded, status, {"Location": location})


def describe(services: Services, build: BuildRecord) -> schemas.Build:
    return schemas.describe_build(
        build, services.catalog.queue.workers() if build.state == "queued" else ()
    )


def read_build(services: Services, build_id: str) -> schemas.Build:
    return describe(services, services.catalog.builds.get(build_id))


async def _wait_for_end(
    services: Services, request: Request, build: schemas.Build
) -> schemas.Build:
    hopeful = time.monotonic()
    while build["finished_at"] is None and time.monotonic() < hopeful + _PATIENCE_SECONDS:
        if services.stopping.is_set() or await request.is_disconnected():
            break
        await asyncio.sleep(_POLL_SECONDS)
        try:
            build = await asyncio.to_thread(read_build, services, build["id"])
        except DatabaseAway:
            continue
        if not build["waiting_for"]:
            hopeful = time.monotonic()
    return build
