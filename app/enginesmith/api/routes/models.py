"""Routes for models and their versions."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter, Request
from msgspec import UNSET, Meta, Struct, UnsetType

from enginesmith.api.openapi.parts import refusals
from enginesmith.api.routes import schemas
from enginesmith.api.routes.bodies import JsonBody
from enginesmith.api.routes.parameters import (
    Limit,
    Name,
)
from enginesmith.api.routes.readiness import current_model, require_servable
from enginesmith.api.services import Provided, Services
from enginesmith.catalog import records
from enginesmith.catalog.database import DatabaseAway
from enginesmith.catalog.models import find_build, find_version
from enginesmith.catalog.releases import find_engine
from enginesmith.core.devices import MAX_REPLICAS
from enginesmith.core.errors import Conflict, DeadlinePassed, InvalidInput
from enginesmith.core.trials import Trial

router = APIRouter(prefix="/models", tags=["Models"])

Share = Annotated[float, Meta(gt=0, le=1, description="Of the requests that name no version.")]


class ShadowChoice(Struct, forbid_unknown_fields=True):
    """A version, or one of its builds."""

    share: Share = 1.0
    version: int | None = None
    build: str | None = None


class CanaryChoice(Struct, forbid_unknown_fields=True):
    """A version, or one of its builds."""

    share: Share
    version: int | None = None
    build: str | None = None


class ModelChanges(Struct, forbid_unknown_fields=True):
    live_version: int | UnsetType | None = UNSET
    keep_loaded: bool | UnsetType = UNSET
    replicas: Annotated[int, Meta(ge=1, le=MAX_REPLICAS)] | UnsetType = UNSET
    isolated: bool | UnsetType = UNSET
    canary: CanaryChoice | UnsetType | None = UNSET
    shadow: ShadowChoice | UnsetType | None = UNSET


class VersionChanges(Struct, forbid_unknown_fields=True):
    active_build: str | None
    check: Annotated[
        bool, Meta(description="Load the build first, and refuse if it cannot run on this host.")
    ] = False


_MODEL_CHANGES = JsonBody(
    ModelChanges, '{"live_version": 1}', '{"canary": {"version": 3, "share": 0.1}}'
)
_VERSION_CHANGES = JsonBody(VersionChanges, '{"active_build": "ID"}')


@router.get("")
def list_models(
    services: Provided, limit: Limit = 100, cursor: Name = None
) -> schemas.Page[schemas.Model]:
    found, workers = (
        services.catalog.models.page(limit + 1, cursor or ""),
        services.catalog.queue.workers(),
    )
    items = [
        schemas.describe_model(model, services.routes.models.get(model.name), workers)
        for model in found[:limit]
    ]
    return schemas.Page(items=items, next=items[-1]["name"] if len(found) > limit else None)


@router.get("/{name}")
def get_model(services: Provided, name: str) -> schemas.Model:
    return _describe(services, services.catalog.models.get(name))


@router.patch("/{name}", responses=refusals(Conflict), openapi_extra=_MODEL_CHANGES.described)
async def change_model(services: Provided, request: Request, name: str) -> schemas.Model:
    """Pins the live version, says how it is loaded, or starts or ends a canary or a shadow."""
    given = await _MODEL_CHANGES.read(request)
    changes: dict[str, object] = {
        "pinned_version": given.live_version,
        "keep_loaded": given.keep_loaded,
        "replicas": given.replicas,
        "isolated": given.isolated,
    }
    for role, choice in (("canary", given.canary), ("shadow", given.shadow)):
        changes[role] = choice and await asyncio.to_thread(_trial, services, name, role, choice)
    stated = {column: value for column, value in changes.items() if value is not UNSET}
    await asyncio.to_thread(services.catalog.releases.update, name, stated)
    await services.supervisor.settle(name)
    return await asyncio.to_thread(get_model, services, name)


@router.delete("/{name}", status_code=204, responses=refusals(Conflict))
async def delete_model(services: Provided, name: str) -> None:
    await _delete(services, name, None)


@router.get("/{name}/versions/{version}")
def get_version(services: Provided, name: str, version: int) -> schemas.Version:
    model = services.catalog.models.get(name)
    return _describe(services, model)["versions"][
        model.versions.index(find_version(model, version))
    ]


@router.patch(
    "/{name}/versions/{version}",
    responses=refusals(Conflict, DeadlinePassed),
    openapi_extra=_VERSION_CHANGES.described,
)
async def change_version(
    services: Provided, request: Request, name: str, version: int
) -> schemas.Version:
    """Pins the build that serves this version; null follows the newest again."""
    given = await _VERSION_CHANGES.read(request)
    if given.check and given.active_build:
        model = await current_model(services, name)
        await require_servable(services, find_engine(model, version, given.active_build))
    await asyncio.to_thread(services.catalog.releases.pin_build, name, version, given.active_build)
    await services.supervisor.settle(name)
    return await asyncio.to_thread(get_version, services, name, version)


@router.delete("/{name}/versions/{version}", status_code=204)
async def delete_version(services: Provided, name: str, version: int) -> None:
    """Deletes a version.

    If it is pinned, the pin moves to the nearest older version that can serve.
    """
    await _delete(services, name, version)


def _trial(services: Services, name: str, role: str, choice: CanaryChoice | ShadowChoice) -> Trial:
    version, build = choice.version, (choice.build or "").strip() or None
    if version is None:
        if build is None:
            raise InvalidInput(f"A {role} needs a 'version' or a 'build'.", "invalid_request")
        version = find_build(services.catalog.models.get(name), build).version
    return Trial(version, choice.share, build, datetime.now(UTC))


def _describe(services: Services, model: records.Model) -> schemas.Model:
    return schemas.describe_model(
        model, services.routes.models.get(model.name), services.catalog.queue.workers()
    )


async def _delete(services: Services, name: str, version: int | None) -> None:
    unloadable = schemas.unloadable_versions(services.routes.models.get(name))
    await asyncio.to_thread(services.catalog.models.delete, name, version, unloadable)
    await services.supervisor.refresh()
    with suppress(DatabaseAway):  # It is deleted, and housekeeping frees its files later.
        await asyncio.to_thread(services.catalog.blobs.free_unused)
