"""Lets pages from the origins in `cors_origins` call the service."""

from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp

from enginesmith.api.http.errors import error_response
from enginesmith.core.errors import Forbidden


class Cors(CORSMiddleware):
    """The outermost layer: a preflight carries no key, and a page must read errors too."""

    def __init__(self, app: ASGIApp, origins: Sequence[str]) -> None:
        # Keys travel in a header, never in cookies, so credentials stay off and "*" holds.
        super().__init__(
            app,
            allow_origins=[origin.lower().rstrip("/") for origin in origins],
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["*"],
        )

    def preflight_response(self, request_headers: Headers) -> Response:
        response = super().preflight_response(request_headers)
        if response.status_code < 400:
            return response
        refusal = Forbidden(
            f"{bytes(response.body).decode()}. A page from '{request_headers['origin'][:80]}' "
            "needs its origin in ENGINESMITH_CORS_ORIGINS.",
            "origin_not_allowed",
        )
        response = error_response(refusal)
        response.headers["vary"] = "Origin"
        return response
