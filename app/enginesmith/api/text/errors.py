"""An error's body, in the form that the clients of its route read."""

from enginesmith.core.errors import ServiceError

OPENAI_PATHS = ("/v1/embeddings", "/v1/models")
_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_TEI_TYPES = {"empty_text": "Empty", "tokenizer_failed": "Tokenizer", "queue_full": "Overloaded"}


def error_form(error: ServiceError, path: str) -> dict[str, object]:
    """Every form has our `code`, and the details."""
    body, is_ours = error.body(), error.status >= 500
    if path.startswith(OPENAI_PATHS):
        kind = "server_error" if is_ours else _OPENAI_TYPES.get(error.status)
        body["error"] = {
            "message": error.message,
            "type": kind or "invalid_request_error",
            "param": None,
            "code": error.code,
        }
    elif path.startswith("/tei/"):
        usual = "Unhealthy" if error.status == 503 else "Backend" if is_ours else "Validation"
        body["error_type"] = _TEI_TYPES.get(error.code, usual)
    return body
