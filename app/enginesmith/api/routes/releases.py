"""Routes that judge a version or a build, and make it live."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Request
from msgspec import Meta, Struct

from enginesmith.api.comparison.report import Comparison, compare
from enginesmith.api.openapi.parts import refusals
from enginesmith.api.routes import schemas
from enginesmith.api.routes.bodies import JsonBody
from enginesmith.api.routes.models import get_model
from enginesmith.api.routes.parameters import refuse_other_parameters
from enginesmith.api.routes.readiness import current_model, require_servable
from enginesmith.api.services import Provided, Services
from enginesmith.catalog.models import find_build
from enginesmith.catalog.records import BuildRecord, Model
from enginesmith.catalog.releases import find_engine, require_engine, staged_build
from enginesmith.catalog.succession import live_build, serving_build
from enginesmith.core.errors import Conflict, DeadlinePassed, Overloaded

router = APIRouter(prefix="/models", tags=["Models"])


class Promotion(Struct, forbid_unknown_fields=True):
    build: Annotated[
        str | None, Meta(description="By default, its canary or its newest, staged or not.")
    ] = None


class CompareRequest(Struct, forbid_unknown_fields=True):
    version: Annotated[
        int | None,
        Meta(description="The build that promoting it would make live. Default: newest."),
    ] = None
    build: str | None = None
    against: Annotated[
        int | str | None, Meta(description="A version or a build. By default, the live one.")
    ] = None


_PROMOTION = JsonBody(Promotion, "{}", '{"build": "ID"}')
_COMPARISON = JsonBody(CompareRequest, '{"version": 2}', '{"version": 3, "against": 2}')


@router.post(
    "/{name}/versions/{version}/promote",
    responses=refusals(Conflict, DeadlinePassed),
    openapi_extra=_PROMOTION.described,
)
async def promote_version(
    services: Provided, request: Request, name: str, version: int
) -> schemas.Model:
    """Makes a version live, and ends its canary.

    It is loaded first, so no request here waits for that.
    """
    refuse_other_parameters(request, [])
    given = await _PROMOTION.read(request)
    model = await current_model(services, name)
    build = _candidate(services, model, version, given.build)
    await require_servable(services, build)
    await asyncio.to_thread(services.catalog.releases.promote, name, version, build.id)
    await services.supervisor.settle(name, build.id)
    return await asyncio.to_thread(get_model, services, name)


@router.post(
    "/{name}/compare",
    responses=refusals(Conflict, Overloaded, DeadlinePassed),
    openapi_extra=_COMPARISON.described,
)
async def compare_versions(services: Provided, request: Request, name: str) -> Comparison:
    """Tells whether today's requests would still work, how the answers differ, and which is
    faster."""
    refuse_other_parameters(request, [])
    given = await _COMPARISON.read(request)
    model = await current_model(services, name)
    version = given.version
    if version is None:
        named = find_build(model, given.build.strip()) if given.build else model.versions[-1]
        version = named.version
    candidate = _candidate(services, model, version, given.build)
    return await compare(services, model, candidate, _baseline(services, model, given.against))


def _candidate(services: Services, model: Model, version: int, build: str | None) -> BuildRecord:
    if build:
        return find_engine(model, version, build.strip())
    return staged_build(model, version) or build_that_serves(services, model, version)


def _baseline(services: Services, model: Model, against: int | str | None) -> BuildRecord:
    if against is None:
        routes, live = services.routes.models.get(model.name), live_build(model)
        against = (routes and routes.live_version) or (live.version if live else None)
    if against is None:
        message = f"'{model.name}' has no live version to compare with. Name one as 'against'."
        raise Conflict(message, "not_built")
    text = str(against).strip()
    if isinstance(against, int) or (text.isascii() and text.isdigit() and len(text) < 10):
        return build_that_serves(services, model, int(text))
    return find_engine(model, find_build(model, text).version, text)


def build_that_serves(services: Services, model: Model, version: int) -> BuildRecord:
    """Returns the build that answers for that version here or, if none can, elsewhere."""
    require_engine(model, version, "serve")
    engines = [b for b in model.builds if b.version == version and b.state == "succeeded"]
    routes = services.routes.models.get(model.name)
    route = routes.versions.get(version) if routes else None
    here = [b for b in engines if route and route.build == b.id and route.state != "unavailable"]
    return here[0] if here else serving_build(model, version) or engines[0]
