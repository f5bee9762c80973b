"""The errors that each operation may answer with."""

from enginesmith.api.openapi.parts import JSON, TEXT, Json, header, media, ref
from enginesmith.api.text.errors import OPENAI_PATHS

SCHEMAS: Json = {
    "Error": {
        "type": "object",
        "description": "Some errors add details, such as the `input` at fault.",
        "required": ["error", "code"],
        "properties": {
            "error": TEXT | {"description": "What is wrong, and how to fix it."},
            "code": TEXT | {"pattern": "^[a-z0-9_]+$", "description": "For programs to act on."},
        },
    },
    "OpenAiError": {
        "type": "object",
        "description": "The form that OpenAI's clients read.",
        "required": ["error", "code"],
        "properties": {
            "error": {
                "type": "object",
                "required": ["message", "type", "code"],
                "properties": {
                    "message": TEXT,
                    "type": TEXT,
                    "code": TEXT,
                    "param": {"type": "null"},
                },
            },
            "code": TEXT,
        },
    },
}

# Each status: its meaning, then one code and message that it comes with.
_ERRORS = {
    400: ("The request broke off.", "incomplete_request", "The client hung up."),
    401: ("Keys are set, and none valid was sent.", "unauthorized", "This needs a valid key."),
    403: ("Not for this key, origin or host name.", "forbidden", "This key may only infer."),
    404: ("There is no such thing.", "unknown_model", "There is no model 'classifer'."),
    408: ("The body stalled.", "request_timeout", "The body did not arrive within 60 s."),
    409: ("Its state does not allow this.", "not_built", "Version 1 has no engine."),
    413: ("The body is over a limit.", "too_large", "The request is over the limit."),
    415: ("An unknown encoding.", "unsupported_encoding", "'br' is not gzip or deflate."),
    422: ("The content is wrong.", "invalid_request", "The body must be a JSON object."),
    429: ("A queue is full.", "queue_full", "1024 requests already wait for this model."),
    500: ("A fault of the service.", "internal_error", "The service failed. Its log tells why."),
    503: ("Not possible here or now.", "database_unavailable", "The database is not available."),
    504: ("The deadline passed.", "deadline_passed", "The request was not answered in time."),
}
_HEADERS = {
    401: {"WWW-Authenticate": header("`Bearer`")},
    429: {"Retry-After": header("Seconds.", {"type": "integer"})},
}
# Beyond those that follow from an operation's parameters and body, by its path's last part.
_FURTHER = {
    "POST infer": (404, 409, 429, 504),
    "POST models": (409, 429),
    "POST builds": (409, 429),
    "POST refit": (409, 429),
    "POST tune": (409, 429),
    "POST promote": (409, 504),
    "POST rollback": (409, 504),
    "POST compare": (409, 429, 504),
    "POST keys": (409,),
    "DELETE {name}": (409,),
    "POST cancel": (409,),
    "POST load": (409, 504),
    "POST unload": (409,),
    "PATCH {name}": (409,),
    "PATCH {version}": (409, 504),
    "GET traffic": (409,),
    "GET engine": (409,),
    "GET onnx": (409,),
    "GET reproducer": (409,),
}

RESPONSES: Json = {
    f"Error{status}": {
        "description": meaning,
        "headers": _HEADERS.get(status, {}),
        "content": {JSON: media(ref("Error"), {"error": message, "code": code})},
    }
    for status, (meaning, code, message) in _ERRORS.items()
}


def _reply(status: int, path: str) -> Json:
    if path.startswith(OPENAI_PATHS):
        return {"description": _ERRORS[status][0], "content": {JSON: media(ref("OpenAiError"))}}
    return {"$ref": f"#/components/responses/Error{status}"}


def add_errors(method: str, path: str, operation: Json) -> None:
    statuses = {500, *_FURTHER.get(f"{method} {path.rpartition('/')[2]}", ())}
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
    if path.startswith(("/v1/", "/tei/", "/v2/rerank")):
        statuses |= {404, 409, 422, 429, 504} if method == "POST" else {409, 422}
    errors = {str(status): _reply(status, path) for status in statuses}
    operation["responses"] = dict(sorted((errors | operation["responses"]).items()))
