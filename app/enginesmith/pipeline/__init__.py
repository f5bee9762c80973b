"""The process that runs a pipeline. A pipeline's own code may import the two errors here."""

__all__ = ["BadRequest", "ModelError"]


class BadRequest(Exception):
    """Refuses a request. Its client gets the message, with the status 422."""


class ModelError(Exception):
    """A call of a model failed. If the pipeline lets it pass, its client gets the same error."""

    def __init__(self, model: str, status: int, code: str, message: str) -> None:
        super().__init__(f"The pipeline's call of '{model}' failed. {message}")
        self.model, self.status, self.code = model, status, code
