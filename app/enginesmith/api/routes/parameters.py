"""Parameters and small JSON bodies that several management routes read."""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection
from typing import Annotated, Any

from fastapi import Query, Request
from starlette.requests import ClientDisconnect

from enginesmith.api.codecs.json_body import read_json
from enginesmith.api.http.errors import BodyTimeout, ClientGone
from enginesmith.core.errors import InvalidInput, TooLarge
from enginesmith.core.names import NAME

MAX_JSON_BYTES = 2**20

Limit = Annotated[int, Query(ge=1, le=1000, description="The most items on a page.")]
Position = Annotated[int, Query(ge=0, lt=2**63)]
Name = Annotated[str | None, Query(pattern=f"^{NAME.pattern}$")]
Wait = Annotated[bool, Query(description="Answer once the build has ended and loaded.")]


async def stream_body(
    request: Request, limit: int, too_large: Callable[[], TooLarge]
) -> AsyncIterator[bytes]:
    if int(request.headers.get("content-length") or 0) > limit:
        raise too_large()
    size, chunks = 0, request.stream()
    seconds = request.app.state.services.settings.request_timeout_ms / 1000
    try:
        # An upload may take any time, as long as it keeps coming.
        while (chunk := await asyncio.wait_for(anext(chunks, None), seconds)) is not None:
            if (size := size + len(chunk)) > limit:
                raise too_large()
            yield chunk
    except TimeoutError:
        raise BodyTimeout(f"No more of the request's body came for {seconds:g} s.") from None
    except ClientDisconnect:
        raise ClientGone from None


async def read_object(request: Request) -> dict[str, Any]:
    """Reads the body as JSON whatever its type, as `curl -d` sends none that fits. None is {}."""

    def too_large() -> TooLarge:
        return TooLarge(f"This route takes at most {MAX_JSON_BYTES} bytes.")

    chunks = [chunk async for chunk in stream_body(request, MAX_JSON_BYTES, too_large)]
    return parse_object(b"".join(chunks))


def parse_object(body: bytes) -> dict[str, Any]:
    value = read_json(body, arrays=False) if body.strip() else {}
    if not isinstance(value, dict):
        raise InvalidInput("The body must be a JSON object.", "invalid_request")
    return value


def refuse_other_parameters(request: Request, known: Collection[str]) -> None:
    """Refuses unknown query parameters.

    An option in the URL would otherwise be ignored, and the wrong engine built.
    """
    for name in request.query_params:
        if name not in known:
            message = f"'{name[:80]}' is not a query parameter here. Options go in the body."
            raise InvalidInput(message, "invalid_option")
