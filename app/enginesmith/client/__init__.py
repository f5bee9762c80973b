"""The Python client. It loads httpx and NumPy, and none of the server's libraries."""

from enginesmith.client.connection import Unreachable
from enginesmith.client.routes import Client
from enginesmith.core.errors import (
    Conflict,
    DeadlinePassed,
    Forbidden,
    InvalidInput,
    NotFound,
    Overloaded,
    ServiceError,
    TooLarge,
    Unauthorized,
    Unavailable,
)

__all__ = [
    "Client",
    "Conflict",
    "DeadlinePassed",
    "Forbidden",
    "InvalidInput",
    "NotFound",
    "Overloaded",
    "ServiceError",
    "TooLarge",
    "Unauthorized",
    "Unavailable",
    "Unreachable",
]
