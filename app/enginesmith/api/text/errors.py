"""An error's body, in the form that the clients of its route read."""

from typing import Annotated, TypedDict

from msgspec import Meta

from enginesmith.core.errors import ServiceError

OPENAI_PATHS = ("/v1/embeddings", "/v1/models")
_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_TEI_TYPES = {"empty_text": "Empty", "tokenizer_failed": "Tokenizer", "queue_full": "Overloaded"}


class ErrorReply(TypedDict):
    """This is the body of every error. Some errors add details, such as the `input` at fault."""

    error: Annotated[str, Meta(description="What is wrong, and how to fix it.")]
    code: Annotated[str, Meta(pattern="^[a-z0-9_]+$", description="For programs to act on.")]


class OpenAiProblem(TypedDict):
    message: str
    type: str
    param: None
    code: str


class OpenAiError(TypedDict):
    """The form that OpenAI's clients read."""

    error: OpenAiProblem
    code: str


def error_form(error: ServiceError, path: str) -> dict[str, object]:
    """Gives the body for a path. Every form has our `code`, and the details."""
    body, is_ours = error.body(), error.status >= 500
    if path.startswith(OPENAI_PATHS):
        kind = "server_error" if is_ours else _OPENAI_TYPES.get(error.status)
        body["error"] = OpenAiProblem(
            message=error.message, type=kind or "invalid_request_error", param=None, code=error.code
        )
    elif path.startswith("/tei/"):
        usual = "Unhealthy" if error.status == 503 else "Backend" if is_ours else "Validation"
        body["error_type"] = _TEI_TYPES.get(error.code, usual)
    return body
