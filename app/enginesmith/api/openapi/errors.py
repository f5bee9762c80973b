"""Describes the errors that each operation may answer with."""

from enginesmith.api.openapi.parts import JSON, Json, header, media, schema_of
from enginesmith.api.text.errors import OPENAI_PATHS, ErrorReply, OpenAiError

_MEANINGS = {
    400: "The request broke off.",
    401: "Keys are set, and none valid was sent.",
    403: "Not for this key, origin or host name.",
    404: "There is no such thing.",
    408: "The body stalled.",
    409: "Its state does not allow this.",
    413: "The body is over a limit.",
    415: "An unknown encoding.",
    422: "The content is wrong.",
    429: "A queue is full.",
    500: "A fault of the service.",
    503: "Not possible here or now.",
    504: "The deadline passed.",
}
_HEADERS = {
    401: {"WWW-Authenticate": header("`Bearer`")},
    429: {"Retry-After": header("Seconds.", {"type": "integer"})},
}


def _reply(status: int, kind: type) -> Json:
    return {
        "description": _MEANINGS[status],
        "headers": _HEADERS.get(status, {}),
        "content": {JSON: media(schema_of(kind))},
    }


def shared_replies() -> Json:
    return {f"Error{status}": _reply(status, ErrorReply) for status in _MEANINGS}


def add_errors(path: str, operation: Json) -> None:
    """Fills in the route's own `refusals`, and those that follow from what it takes."""
    replies = operation["responses"]
    statuses = {500, *(status for status in map(int, replies) if status >= 400)}
    names = {parameter["name"] for parameter in operation.get("parameters", ())}
    if operation.get("security") != []:
        statuses |= {401, 403, 503}
    if "{" in path:
        statuses |= {404, 409} if path.startswith("/v2/models/") else {404}
    if names:
        statuses |= {422}
    if "requestBody" in operation:
        statuses |= {400, 408, 413, 422}
    if "Content-Encoding" in names:
        statuses |= {415}
    if path.startswith(("/v1/", "/tei/")):
        statuses |= {409, 422}
    for status in statuses:
        if path.startswith(OPENAI_PATHS):
            replies[str(status)] = _reply(status, OpenAiError)
        elif "content" not in replies.get(str(status), {}):
            replies[str(status)] = {"$ref": f"#/components/responses/Error{status}"}
    operation["responses"] = dict(sorted(replies.items()))
