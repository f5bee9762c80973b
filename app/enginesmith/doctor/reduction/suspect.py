"""A graph that failed, with what it takes to make it fail again."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from enginesmith.backends.interface import Problem
from enginesmith.core.profiles import Profile
from enginesmith.core.signature import Signature
from enginesmith.core.targets import Backend

Kind = Literal["refused", "crashed", "stalled", "cannot_run", "wrong"]


@dataclass(frozen=True)
class Failure:
    kind: Kind
    problems: list[Problem] = field(default_factory=list)


@dataclass(frozen=True)
class Answers:
    """The verification that an engine failed."""

    signature: Signature
    cases: Path
    # The graph before its precision was lowered, if it was.
    unlowered: Path | None = None


@dataclass(frozen=True)
class Suspect:
    backend: Backend
    # As the compiler got it.
    model: Path
    profiles: list[Profile]
    failure: Failure
    answers: Answers | None = None
