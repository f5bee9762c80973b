"""The errors of HTTP itself, and any error as a reply."""

import orjson
from starlette.responses import Response

from enginesmith.api.text.errors import error_form
from enginesmith.core.errors import ServiceError, TooLarge


class BadRequest(ServiceError):
    status = 400
    default_code = "bad_request"


class ClientGone(ServiceError):
    status = 400
    default_code = "incomplete_request"

    def __init__(self) -> None:
        super().__init__("The client hung up before its request was complete.")


class BodyTimeout(ServiceError):
    status = 408
    default_code = "request_timeout"


class HeadTooLarge(ServiceError):
    status = 431
    default_code = "headers_too_large"


def request_too_large(limit: int) -> TooLarge:
    return TooLarge(
        f"The request is over the limit of {limit} bytes. Send fewer rows at a time, "
        "or raise ENGINESMITH_MAX_REQUEST_BYTES."
    )


def error_response(error: ServiceError, path: str = "") -> Response:
    """Words the error in the form of the protocol that `path` belongs to."""
    headers = {}
    if error.status == 401:
        headers["www-authenticate"] = "Bearer"
    elif error.status == 429 or error.code == "too_many_files":
        headers["retry-after"] = "1"
    body = orjson.dumps(error_form(error, path))
    return Response(body, error.status, headers, "application/json")
