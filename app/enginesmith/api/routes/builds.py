"""Routes for the queue, logs and downloads."""

import asyncio
import json
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Header, Query, Request
from fastapi.responses import FileResponse, PlainTextResponse, Response, StreamingResponse

from enginesmith.api.openapi.parts import DOWNLOAD, TEXT, media, refusals
from enginesmith.api.routes import schemas
from enginesmith.api.routes.parameters import Limit, Name, Position
from enginesmith.api.routes.queueing import describe, read_build
from enginesmith.api.services import Provided, Services
from enginesmith.catalog.blob_store import checked_path
from enginesmith.catalog.database import DatabaseAway
from enginesmith.catalog.records import Artifacts, Blob, BuildRecord, BuildState
from enginesmith.core.errors import Conflict, NotFound

router = APIRouter(prefix="/builds", tags=["Builds"])


_FOLLOW_SECONDS = 0.2
_EVENTS = "text/event-stream"
# A log holds names from uploads, which no browser may take for markup.
_LOG_HEADERS = {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}


@router.get("")
def list_builds(
    services: Provided,
    limit: Limit = 100,
    cursor: Position | None = None,
    model: Name = None,
    state: Annotated[list[BuildState] | None, Query()] = None,
) -> schemas.Page[schemas.Build]:
    """Lists the builds, newest first."""
    found = services.catalog.builds.page(limit + 1, cursor, model, state or ())
    workers = services.catalog.queue.workers()
    following = str(found[limit - 1].number) if len(found) > limit else None
    return schemas.Page(
        items=[schemas.describe_build(b, workers) for b in found[:limit]], next=following
    )


@router.get("/{build_id}")
def get_build(services: Provided, build_id: str) -> schemas.Build:
    return read_build(services, build_id)


@router.post("/{build_id}/cancel", responses=refusals(Conflict))
def cancel_build(services: Provided, build_id: str) -> schemas.Build:
    return describe(services, services.catalog.builds.cancel(build_id))


@router.get(
    "/{build_id}/logs",
    response_class=PlainTextResponse,
    responses={200: {"content": {_EVENTS: media(TEXT)}}},
)
async def read_log(
    services: Provided,
    request: Request,
    build_id: str,
    follow: Annotated[bool, Query(description="Stream until the build ends.")] = False,
    last_event_id: Annotated[int, Header(ge=0, lt=2**63)] = 0,
) -> Response:
    """Returns the build's log as plain text.

    `Accept: text/event-stream` follows it: an event for each line, then `end`.
    """
    _, pieces = await asyncio.to_thread(services.catalog.builds.read_log, build_id)
    if _EVENTS in request.headers.get("accept", "").lower():
        events = _events(services, build_id, last_event_id)
        return StreamingResponse(events, media_type=_EVENTS, headers=_LOG_HEADERS)
    if follow:
        text = (piece async for _, piece, _ in _follow(services, build_id, 0) if piece)
        return StreamingResponse(text, media_type="text/plain", headers=_LOG_HEADERS)
    return PlainTextResponse("".join(piece for _, piece in pieces), headers=_LOG_HEADERS)


@router.get(
    "/{build_id}/engine", response_class=FileResponse, responses=DOWNLOAD | refusals(Conflict)
)
def download_engine(services: Provided, build_id: str) -> FileResponse:
    """Returns the engine: a TensorRT plan, or ONNX Runtime's optimized graph."""
    build, artifacts = _succeeded(services, build_id)
    return _download(
        services, build, artifacts.engine, "engine" if build.backend == "tensorrt" else "onnx"
    )


@router.get(
    "/{build_id}/onnx", response_class=FileResponse, responses=DOWNLOAD | refusals(Conflict)
)
def download_onnx(services: Provided, build_id: str) -> FileResponse:
    """Returns the graph as it was compiled, repairs included: one file, or a zip above 2 GB."""
    build, artifacts = _succeeded(services, build_id)
    return _download(services, build, artifacts.onnx, "onnx")


@router.get(
    "/{build_id}/reproducer", response_class=FileResponse, responses=DOWNLOAD | refusals(Conflict)
)
def download_reproducer(services: Provided, build_id: str) -> FileResponse:
    """Returns a zip of the smallest model that fails as this build did, with its inputs and
    profiles."""
    build = services.catalog.builds.get(build_id)
    if not build.ended:
        raise Conflict(f"Build {build_id} has not ended: it is {build.state}.", "not_built")
    if build.reproducer is None:
        message = (
            f"Build {build_id} has no reproducer. One is made when a graph fails to compile, or "
            "its engine's answers differ, and the failure recurs."
        )
        raise NotFound(message, "no_reproducer")
    return _download(services, build, build.reproducer, "zip", "-reproducer")


async def _follow(
    services: Services, build_id: str, after: int
) -> AsyncIterator[tuple[int, str, str | None]]:
    """Yields the log's numbered pieces, then an empty one with the state that the build ended in.

    A service that stops breaks off with no ending, so that the client resumes elsewhere.
    """
    while not services.stopping.is_set():
        try:
            build, pieces = await asyncio.to_thread(
                services.catalog.builds.read_log, build_id, after
            )
        except NotFound:
            yield after, "", "deleted"
            return
        except DatabaseAway:
            await asyncio.sleep(1)
            continue
        for after, piece in pieces:
            yield after, piece, None
        if build.ended:
            yield after, "", build.state
            return
        await asyncio.sleep(_FOLLOW_SECONDS)


async def _events(services: Services, build_id: str, after: int) -> AsyncIterator[str]:
    async for number, piece, ending in _follow(services, build_id, after):
        if ending:
            yield f"event: end\ndata: {json.dumps({'state': ending})}\n\n"
        else:
            *lines, last = piece.splitlines()
            yield "".join(f"data: {line}\n\n" for line in lines) + f"id: {number}\ndata: {last}\n\n"


def _succeeded(services: Services, build_id: str) -> tuple[BuildRecord, Artifacts]:
    build = services.catalog.builds.get(build_id)
    if build.artifacts is None:
        message = f"Build {build_id} has no engine: its state is '{build.state}'."
        raise Conflict(message, "build_failed" if build.ended else "not_built")
    return build, build.artifacts


def _download(
    services: Services, build: BuildRecord, blob: Blob, suffix: str, kind: str = ""
) -> FileResponse:
    path = checked_path(services.catalog.blobs.store, blob)
    with path.open("rb") as file:
        is_zip = file.read(4) == b"PK\x03\x04"
    return FileResponse(
        path,
        media_type="application/zip" if is_zip else "application/octet-stream",
        filename=f"{build.model}-{build.version}{kind}.{'zip' if is_zip else suffix}",
        headers={"ETag": f'"{blob.sha256}"'},
    )
