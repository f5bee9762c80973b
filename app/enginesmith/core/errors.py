"""Errors that a client sees. Each says what is wrong and how to fix it. Anything else is a bug."""

import errno
from dataclasses import asdict
from typing import ClassVar

from enginesmith.core.fixes import Fix


class ServiceError(Exception):
    status: int = 500
    default_code: ClassVar[str] = "internal_error"

    def __init__(self, message: Fix | str, code: str | None = None, **details: object) -> None:
        """Keeps the message, the code and the details.

        A message that names options is a Fix, so that each client can spell them its own way.
        """
        if isinstance(message, Fix):
            details["error_parts"] = [
                p if isinstance(p, str) else asdict(p) for p in message.parts()
            ]
        self.message = str(message)
        super().__init__(self.message)
        self.code = code or self.default_code
        self.details = details

    def body(self) -> dict[str, object]:
        return {"error": self.message, "code": self.code, **self.details}


class Unauthorized(ServiceError):
    status = 401
    default_code = "unauthorized"


class Forbidden(ServiceError):
    status = 403
    default_code = "forbidden"


class NotFound(ServiceError):
    status = 404
    default_code = "not_found"


class Conflict(ServiceError):
    status = 409
    default_code = "conflict"


class TooLarge(ServiceError):
    status = 413
    default_code = "too_large"


class InvalidInput(ServiceError):
    status = 422
    default_code = "invalid_input"


class Overloaded(ServiceError):
    status = 429
    default_code = "queue_full"


class Unavailable(ServiceError):
    status = 503
    default_code = "unavailable"


class DeadlinePassed(ServiceError):
    status = 504
    default_code = "deadline_passed"


BY_STATUS = {kind.status: kind for kind in ServiceError.__subclasses__()}


class PipelineFailed(ServiceError):
    default_code = "pipeline_failed"


def error_of(status: int, code: str, message: str) -> ServiceError:
    """Makes the error that a pipeline has described."""
    return BY_STATUS.get(status, PipelineFailed)(message, code)


def out_of_memory(cause: str) -> Unavailable:
    message = f"There is not enough memory for this request: {cause.rstrip('.')}."
    return Unavailable(f"{message} Try again, or send fewer or smaller rows.", "out_of_memory")


def deadline_passed() -> DeadlinePassed:
    return DeadlinePassed(
        "The request was not answered in time. Raise timeout_ms, or send fewer at once."
    )


def too_many_files() -> Unavailable:
    message = "The service has all the connections and files open that it may. Try again shortly"
    return Unavailable(f"{message}, or raise its limit with `ulimit -n`.", "too_many_files")


def as_service_error(error: Exception) -> ServiceError:
    """Turns any exception into a ServiceError. A plain ServiceError stands for a bug."""
    if isinstance(error, ServiceError):
        return error
    if isinstance(error, MemoryError):
        return out_of_memory("the API process could not allocate it")
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return Unavailable(
            "The service's disk is full. Delete old models, or add space.", "disk_full"
        )
    if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
        return too_many_files()
    return ServiceError("The service failed.")


def unknown_model(name: str) -> NotFound:
    message = f"There is no model '{name[:80]}'. GET /models lists them; POST /models adds one."
    return NotFound(message, "unknown_model")


def unknown_version(name: str, version: object) -> NotFound:
    message = f"Model '{name}' has no version {str(version)[:20]}. GET /models/{name} lists them."
    return NotFound(message, "unknown_version")
