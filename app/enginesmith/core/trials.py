"""Canaries and shadows: a version on trial with a share of a model's requests."""

from dataclasses import dataclass
from datetime import datetime


@dataclass(frozen=True)
class Trial:
    version: int
    # Of the requests that name no version, from 0 to 1.
    share: float
    # None follows the build that serves the version.
    build: str | None
    started_at: datetime


@dataclass(frozen=True)
class FailedCanary:
    """One that ended by itself."""

    version: int
    build: str | None
    reason: str
    ended_at: datetime
