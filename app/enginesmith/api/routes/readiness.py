"""Finds out whether an engine runs on this host, before a release sends it requests."""

import asyncio
from contextlib import suppress

from enginesmith.api.routes.release_schemas import serves_now, why_unavailable
from enginesmith.api.services import Services
from enginesmith.catalog.records import BuildRecord, Model
from enginesmith.core.errors import Conflict, DeadlinePassed, Unavailable
from enginesmith.core.fixes import Fix, joined


async def current_model(services: Services, name: str) -> Model:
    """Reads a model, and updates the routes, as another host may have only just ended a build."""
    model = await asyncio.to_thread(services.catalog.models.get, name)
    await services.supervisor.refresh()
    return model


async def try_loading(services: Services, build: BuildRecord) -> str | None:
    """Loads the engine, and returns the reason if its load fails. Another host's is passed by."""
    seconds = services.settings.load_timeout_seconds
    try:
        with suppress(Unavailable):
            await asyncio.wait_for(
                services.supervisor.wait_until_ready(build.model, None, build.id), seconds
            )
    except TimeoutError:
        raise DeadlinePassed(f"Build {build.id} did not load within {seconds:g} s.") from None
    routes = services.routes.models.get(build.model)
    return routes.failures.get(build.id) if routes else None


async def require_servable(services: Services, build: BuildRecord) -> None:
    """Loads the engine, or refuses. A host that serves no version cannot judge for the others."""
    failure = await try_loading(services, build)
    _, route = services.routes.route(build.model, None, build.id)
    routes = services.routes.models[build.model]
    if reason := failure or (serves_now(routes) and why_unavailable(routes, route)):
        raise cannot_run_here(build, joined(reason, "If other hosts run it, ask one of them."))


def cannot_run_here(build: BuildRecord, reason: Fix | str) -> Conflict:
    message = f"Version {build.version} cannot run on this host, so nothing has changed."
    return Conflict(joined(message, reason), "cannot_run_here")
