"""Puts the routes together."""

from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.routing import Match
from starlette.types import ASGIApp

from enginesmith import __version__
from enginesmith.api.cors import Cors
from enginesmith.api.http.errors import error_response
from enginesmith.api.http.middleware import Middleware, inference_handler
from enginesmith.api.oip import router as oip
from enginesmith.api.openapi import page
from enginesmith.api.routes import (
    builds,
    console,
    keys,
    metrics,
    models,
    rebuilds,
    releases,
    rollback,
    system,
    tuning,
    uploads,
    usage,
    version_files,
)
from enginesmith.api.services import Services
from enginesmith.api.text import openai, tei
from enginesmith.core.errors import InvalidInput, ServiceError

_METHODS = ("GET", "HEAD", "POST", "PATCH", "DELETE")


def create_app(services: Services) -> ASGIApp:
    framework = create_framework()
    framework.state.services = services
    middleware, origins = Middleware(services, framework), services.settings.cors_origins
    return Cors(middleware, origins) if origins else middleware


def create_framework() -> FastAPI:
    """Creates the app that serves every route but those of inference."""
    app = FastAPI(
        title="enginesmith",
        version=__version__,
        openapi_url=None,
        # Or an OpenTelemetry provider in the environment would hear of every request.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    of_models = (uploads, models, rebuilds, releases, rollback, tuning, usage, version_files)
    for module in (*of_models, builds, keys, system, metrics, oip, openai, tei, console, page):
        app.include_router(module.router)
    for kind in (ServiceError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, _render_error)
    return app


async def _render_error(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        problems = (f"'{problem['loc'][1]}': {problem['msg']}." for problem in error.errors())
        error = InvalidInput(f"A parameter is wrong. {' '.join(problems)}", "invalid_parameter")
    path = request.scope["path"].removeprefix(request.scope["root_path"])
    if isinstance(error, HTTPException):
        error = oip.unsupported_extension(path) or error
    if isinstance(error, ServiceError):
        return error_response(error, path)
    if not isinstance(error, HTTPException):
        raise error  # The middleware answers it.
    status, headers = HTTPStatus(error.status_code), error.headers
    advice = "/docs lists the routes."
    if status == HTTPStatus.METHOD_NOT_ALLOWED or inference_handler(path):
        allowed = ", ".join(_allowed_methods(request)) or "POST"
        status, headers = HTTPStatus.METHOD_NOT_ALLOWED, {"Allow": allowed}
        advice = f"It takes {allowed}."
    message = f"{status.phrase}: {request.method} {path[:200]}. {advice}"
    refusal = ServiceError(message, status.name.lower())
    refusal.status = status
    response = error_response(refusal, path)
    response.headers.update(headers or {})
    return response


def _allowed_methods(request: Request) -> list[str]:
    """Lists the methods that the request's path allows.

    The framework names only those of the first route with this path.
    """
    return [
        method
        for method in _METHODS
        if any(
            route.matches({**request.scope, "method": method})[0] is Match.FULL
            for route in request.app.routes
        )
    ]
