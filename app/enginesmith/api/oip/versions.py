"""The protocol's versions are strings, and each route of a model may name one or not."""

from typing import Annotated

from fastapi import APIRouter, Depends, Path, Request

from enginesmith.core.errors import unknown_version


def parse_version(model: str, text: str | None) -> int | None:
    if text is not None and not (text.isascii() and text.isdigit() and len(text) < 10):
        raise unknown_version(model[:80], text)
    return None if text is None else int(text)


async def _version_in_path(request: Request, name: str) -> int | None:
    return parse_version(name, request.path_params.get("version"))


async def _declare_version(version: Annotated[str, Path(examples=["1"])]) -> None:
    """Puts the parameter in the OpenAPI document."""


Version = Annotated[int | None, Depends(_version_in_path)]


def with_and_without_version(routes: APIRouter) -> APIRouter:
    both, model = APIRouter(), "/models/{name}"
    both.include_router(routes, prefix=model)
    both.include_router(
        routes, prefix=model + "/versions/{version}", dependencies=[Depends(_declare_version)]
    )
    return both
