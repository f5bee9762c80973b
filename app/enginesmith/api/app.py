"""Puts the routes together."""

from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from enginesmith import __version__
from enginesmith.api import builds, console, metrics, models, system, tuning, uploads, usage
from enginesmith.api.cors import Cors
from enginesmith.api.exchange import error_body, error_headers
from enginesmith.api.gateway import Gateway
from enginesmith.api.oip import router as oip
from enginesmith.api.services import Services
from enginesmith.errors import InvalidInput, ServiceError


def create_app(services: Services) -> ASGIApp:
    app = FastAPI(title="enginesmith", version=__version__, docs_url=None, redoc_url=None)
    app.state.services = services
    for module in (uploads, models, tuning, usage, builds, system, metrics, oip, console):
        app.include_router(module.router)
    for kind in (ServiceError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, _render_error)
    gateway, origins = Gateway(services, app), services.settings.cors_origins
    return Cors(gateway, origins) if origins else gateway


async def _render_error(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        problems = (f"'{problem['loc'][1]}': {problem['msg']}." for problem in error.errors())
        error = InvalidInput(f"A parameter is wrong. {' '.join(problems)}", "invalid_parameter")
    if isinstance(error, HTTPException):
        error = oip.unsupported_extension(request.scope["path"]) or error
    if isinstance(error, ServiceError):
        return Response(error_body(error), error.status, error_headers(error), "application/json")
    if not isinstance(error, HTTPException):
        raise error  # The gateway answers it.
    status = HTTPStatus(error.status_code)
    message = (
        f"{status.phrase}: {request.method} {request.scope['path'][:200]}. /docs lists the routes."
    )
    body = error_body(ServiceError(message, status.name.lower()))
    return Response(body, status, error.headers, "application/json")
