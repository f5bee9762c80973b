"""Routes for named keys, and for the record of changes."""

import asyncio
from contextlib import suppress
from datetime import datetime
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from msgspec import Meta, Struct
from pydantic import BaseModel, Field

from enginesmith.api.openapi.parts import refusals
from enginesmith.api.routes import schemas
from enginesmith.api.routes.bodies import JsonBody
from enginesmith.api.routes.parameters import (
    Limit,
    Name,
    Position,
    read_object,
    refuse_other_parameters,
)
from enginesmith.api.services import Provided
from enginesmith.core.errors import Conflict, Unavailable
from enginesmith.core.keys import CALLER, Role, read_patterns
from enginesmith.core.names import require_name

router = APIRouter(tags=["Keys"])

_MODELS = "The names that it is limited to, where * is any text. Null is every model."


class KeyRequest(Struct, forbid_unknown_fields=True):
    name: str
    role: Role = "infer"
    models: Annotated[list[str] | None, Meta(description=_MODELS)] = None


_KEY_REQUEST = JsonBody(KeyRequest, '{"name": "team-a", "role": "admin", "models": ["team-a-*"]}')


class Key(BaseModel):
    name: str
    role: Role
    models: list[str] | None = Field(description=_MODELS)
    created_at: datetime


class NewKey(Key):
    key: str = Field(description="The secret. No other reply has it.")


class Caller(BaseModel):
    name: str | None = Field(description="As events and logs give it. Null if no key is needed.")
    role: Role
    models: list[str] | None = Field(description=_MODELS)


class Event(BaseModel):
    id: int
    time: datetime
    key: str | None = Field(description="Its name. `env:N` is the Nth of ENGINESMITH_ADMIN_KEYS.")
    request_id: str | None = Field(description="Null if the service acted by itself.")
    action: str = Field(examples=["uploaded"])
    model: str | None
    version: int | None
    details: dict[str, Any]


@router.post(
    "/keys", status_code=201, responses=refusals(Conflict), openapi_extra=_KEY_REQUEST.described
)
async def add_key(services: Provided, request: Request, response: Response) -> NewKey:
    """Makes a key. It works on this host at once, and on the others within 2 s."""
    refuse_other_parameters(request, [])
    body = await read_object(request)
    if isinstance(role := body.get("role"), str):
        body["role"] = role.strip().lower()
    given = _KEY_REQUEST.convert(body)
    models = None if given.models is None else read_patterns(given.models)
    name = require_name(given.name.strip())
    made, secret = await asyncio.to_thread(services.catalog.keys.add, name, given.role, models)
    with suppress(Unavailable):  # The key is made, and an error would lose its secret for good.
        await services.supervisor.refresh()
    response.headers["Cache-Control"] = "no-store"
    return NewKey(**vars(made), key=secret)


@router.get("/keys")
def list_keys(services: Provided, limit: Limit = 100, cursor: Name = None) -> schemas.Page[Key]:
    """Lists the keys by name. Those from the environment are not listed."""
    found = services.catalog.keys.page(limit + 1, cursor or "")
    items = [Key(**vars(key)) for key in found[:limit]]
    return schemas.Page(items=items, next=items[-1].name if len(found) > limit else None)


@router.delete("/keys/{name}", status_code=204, responses=refusals(Conflict))
async def revoke_key(services: Provided, name: str) -> None:
    """Revokes a key. It stops working on this host at once, and on the others within 2 s."""
    await asyncio.to_thread(services.catalog.keys.revoke, name)
    await services.supervisor.refresh()


@router.get("/whoami")
async def describe_caller() -> Caller:
    """Describes the key that asks. Every key may."""
    return Caller.model_validate(CALLER.get(), from_attributes=True)


@router.get("/events")
def list_events(
    services: Provided,
    limit: Limit = 100,
    cursor: Position | None = None,
    model: Name = None,
    key: Annotated[str | None, Query(pattern=r"^[A-Za-z0-9._:-]{1,64}$")] = None,
) -> schemas.Page[Event]:
    """Lists every change, newest first. A limited key gets those to its own models."""
    found = services.catalog.events.page(limit + 1, cursor, model, key)
    items = [Event(**vars(event)) for event in found[:limit]]
    return schemas.Page(items=items, next=str(items[-1].id) if len(found) > limit else None)
