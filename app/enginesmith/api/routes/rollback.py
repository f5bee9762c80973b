"""The route that returns a model to what was live before."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Header, Request
from msgspec import Meta, Struct

from enginesmith.api.openapi.parts import refusals
from enginesmith.api.routes import schemas
from enginesmith.api.routes.bodies import JsonBody
from enginesmith.api.routes.models import get_model
from enginesmith.api.routes.parameters import refuse_other_parameters
from enginesmith.api.routes.readiness import cannot_run_here, current_model, try_loading
from enginesmith.api.routes.release_schemas import rollback_choices
from enginesmith.api.routes.releases import build_that_serves
from enginesmith.api.services import Provided, Services
from enginesmith.catalog.events import Event
from enginesmith.catalog.idempotency import key_digest
from enginesmith.catalog.models import find_build
from enginesmith.catalog.records import BuildRecord, Model
from enginesmith.catalog.releases import find_engine
from enginesmith.core.errors import Conflict, DeadlinePassed, InvalidInput

router = APIRouter(prefix="/models", tags=["Models"])


class Rollback(Struct, forbid_unknown_fields=True):
    """Where to return to. By default, to what was live before."""

    version: int | None = None
    build: Annotated[str | None, Meta(description="By default, the one that serves it.")] = None


_ROLLBACK = JsonBody(Rollback, "{}", '{"version": 2}')


@router.post(
    "/{name}/rollback",
    responses=refusals(Conflict, DeadlinePassed),
    openapi_extra=_ROLLBACK.described,
)
async def roll_back(
    services: Provided,
    request: Request,
    name: str,
    idempotency_key: Annotated[
        str | None, Header(description="A repeat with the same key changes nothing.")
    ] = None,
) -> schemas.Model:
    """Pins what was live before, and ends the canary and the shadow. The engine is loaded first."""
    refuse_other_parameters(request, [])
    given = await _ROLLBACK.read(request)
    releases, key = services.catalog.releases, idempotency_key and key_digest(idempotency_key)
    model = await current_model(services, name)
    if key and (first := await asyncio.to_thread(releases.find_rollback, model, key)):
        _require_same(first, given)
    elif named := _named_build(services, model, given):
        if failure := await try_loading(services, named):
            raise cannot_run_here(named, failure)
        await asyncio.to_thread(releases.roll_back, name, named.id, key)
    else:
        earlier = await _first_that_loads(services, model)
        await asyncio.to_thread(releases.roll_back, name, earlier, key, seen=model)
    await services.supervisor.settle(name)
    return await asyncio.to_thread(get_model, services, name)


def _require_same(first: Event, given: Rollback) -> None:
    build = given.build and given.build.strip()
    if given.version not in (None, first.version) or build not in (None, first.details["build"]):
        message = "This Idempotency-Key made another rollback. Nothing was changed. Use a new key."
        raise InvalidInput(message, "idempotency_key_reused")


def _named_build(services: Services, model: Model, given: Rollback) -> BuildRecord | None:
    if given.build is not None:
        build = given.build.strip()
        version = find_build(model, build).version if given.version is None else given.version
        return find_engine(model, version, build)
    return None if given.version is None else build_that_serves(services, model, given.version)


async def _first_that_loads(services: Services, model: Model) -> str | None:
    for build in rollback_choices(model, services.routes.models.get(model.name)):
        if await try_loading(services, build) is None:
            return build.id
    return None
