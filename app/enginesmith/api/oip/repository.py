"""Triton's model repository extension. Models come by upload, so this only loads and unloads."""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from typing import Any, Literal

from fastapi import APIRouter, Request
from msgspec import Struct
from pydantic import BaseModel

from enginesmith.api.openapi.parts import refusals
from enginesmith.api.routes.bodies import JsonBody
from enginesmith.api.services import Provided, Services
from enginesmith.catalog.database import DatabaseAway
from enginesmith.core.errors import Conflict, DeadlinePassed, InvalidInput, unknown_model
from enginesmith.ipc.routes import ServingState

router = APIRouter(prefix="/repository")

State = Literal["READY", "LOADING", "UNAVAILABLE"]

_STATES: dict[ServingState, State] = {"ready": "READY", "loading": "LOADING"}


class IndexRequest(Struct):
    ready: bool = False


class ControlRequest(Struct):
    parameters: dict[str, Any] | None = None


class IndexEntry(BaseModel):
    name: str
    version: str
    state: State
    reason: str


class Outcome(BaseModel):
    name: str
    state: State


_INDEX = JsonBody(IndexRequest, '{"ready": true}')
_CONTROL = JsonBody(ControlRequest, "{}")


@router.post("/index", openapi_extra=_INDEX.described)
async def repository_index(services: Provided, request: Request) -> list[IndexEntry]:
    """Lists every version of every model or, with `ready`, those that are loaded."""
    given = await _INDEX.read(request)
    return index(services, given.ready)


def index(services: Services, only_ready: bool) -> list[IndexEntry]:
    return [
        IndexEntry(
            name=name,
            version=str(version),
            state=_STATES.get(route.state, "UNAVAILABLE"),
            reason=str(route.reason or ("unloaded" if route.state == "unloaded" else "")),
        )
        for name, routes in sorted(services.routes.models.items())
        for version, route in sorted(routes.versions.items())
        if route.state == "ready" or not only_ready
    ]


@router.post(
    "/models/{name}/load",
    responses=refusals(Conflict, DeadlinePassed),
    openapi_extra=_CONTROL.described,
)
async def load_model(services: Provided, request: Request, name: str) -> Outcome:
    """Answers once the live version is loaded. One that is loaded already stays as it is."""
    given = await _CONTROL.read(request)
    return await load(services, name, given.parameters or ())


async def load(services: Services, name: str, parameters: Collection[str]) -> Outcome:
    if parameters:
        raise InvalidInput(
            f"Loading takes no '{next(iter(parameters))[:80]}'. Upload files with POST /models, "
            "and change options with POST /models/NAME/versions/N/builds.",
            "unsupported_parameter",
        )
    seconds = services.settings.load_timeout_seconds
    try:
        await asyncio.wait_for(services.supervisor.wait_until_ready(name, None), seconds)
    except TimeoutError:
        raise DeadlinePassed(f"'{name}' did not load within {seconds:g} s.") from None
    await services.supervisor.refresh()  # So that every API process says that it is ready.
    await _record(services, "loaded", name)
    return Outcome(name=name, state="READY")


@router.post(
    "/models/{name}/unload", responses=refusals(Conflict), openapi_extra=_CONTROL.described
)
async def unload_model(services: Provided, request: Request, name: str) -> Outcome:
    """Frees the memory of every version. The next request loads the engine again."""
    await _CONTROL.read(request)
    return await unload(services, name)


async def unload(services: Services, name: str) -> Outcome:
    if name not in services.routes.models:
        raise unknown_model(name)
    with suppress(DatabaseAway):
        if (await asyncio.to_thread(services.catalog.models.get, name)).keep_loaded:
            raise Conflict(
                f"'{name}' is kept loaded. First PATCH /models/{name} with keep_loaded false.",
                "kept_loaded",
            )
    await services.supervisor.unload(name, None)
    await _record(services, "unloaded", name)
    return Outcome(name=name, state="UNAVAILABLE")


async def _record(services: Services, action: str, name: str) -> None:
    with suppress(DatabaseAway):
        await asyncio.to_thread(services.catalog.events.add, action, name)
