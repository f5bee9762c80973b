"""Keys, and the one that the current request came with.

A request reaches models in two ways: through the catalog, and through its host's routes and counts.
Both leave out what `CALLER` may not see, so to every route such a model does not exist.
"""

import functools
import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal, TypeVar

from enginesmith.core.errors import Forbidden, InvalidInput

T = TypeVar("T")
Role = Literal["admin", "infer"]

# Begins the name of a key from the environment. No other key's name has a colon.
FROM_ENVIRONMENT = "env:"
# Any page can send the origin "null", from a sandboxed frame. So both of these need keys.
ORIGINS_OF_ANY_SITE = frozenset({"*", "null"})
MAX_PATTERNS = 64
# Each wildcard multiplies the work of a match that fails.
_MAX_WILDCARDS = 3
_PATTERN = re.compile(r"[A-Za-z0-9*][A-Za-z0-9._*-]{0,63}")


@dataclass(frozen=True)
class Key:
    # None if the service has no keys, or acts by itself.
    name: str | None
    role: Role
    # Patterns of names. None is every model.
    models: tuple[str, ...] | None = None
    # Of its secret, so the same on every host.
    digest: str | None = None

    @functools.cached_property
    def names(self) -> re.Pattern[str]:
        """In the syntax that Python and Postgres share."""
        choices = (p.replace(".", r"\.").replace("*", ".*") for p in self.models or ("*",))
        return re.compile(f"^({'|'.join(choices)})$")

    @property
    def is_in_catalog(self) -> bool:
        return self.name is not None and not self.name.startswith(FROM_ENVIRONMENT)

    @property
    def manages_keys(self) -> bool:
        return self.role == "admin" and self.models is None

    def sees(self, model: str) -> bool:
        return self.models is None or self.names.match(model) is not None

    def require_own(self, model: str) -> None:
        """Refuses a new model's name that this key may not use, whether or not it exists."""
        if not self.sees(model):
            patterns = ", ".join(self.models or ())
            message = f"This key is limited to models named {patterns}, so not '{model}'."
            raise Forbidden(message, "model_not_allowed")


NO_KEY = Key(None, "admin")
CALLER: ContextVar[Key] = ContextVar("caller", default=NO_KEY)


def visible(by_model: Mapping[str, T]) -> Mapping[str, T]:
    caller = CALLER.get()
    return by_model if caller.models is None else _Visible(by_model, caller)


class _Visible(Mapping[str, T]):
    def __init__(self, by_model: Mapping[str, T], caller: Key) -> None:
        self._all = by_model
        self._caller = caller

    def __getitem__(self, model: str) -> T:
        if model in self._all and self._caller.sees(model):
            return self._all[model]
        raise KeyError(model)

    def __iter__(self) -> Iterator[str]:
        return filter(self._caller.sees, self._all)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def digest_of(secret: bytes) -> str:
    """Hashes a secret.

    A made key has 256 random bits, so a slow or salted hash would add nothing.
    """
    return hashlib.sha256(secret).hexdigest()


def read_patterns(given: Sequence[str]) -> tuple[str, ...]:
    patterns = tuple(dict.fromkeys(pattern.strip() for pattern in given))
    if not 1 <= len(patterns) <= MAX_PATTERNS:
        message = f"'models' takes 1 to {MAX_PATTERNS} patterns. Leave it out for every model."
        raise InvalidInput(message, "invalid_pattern")
    for pattern in patterns:
        if not _PATTERN.fullmatch(pattern) or pattern.count("*") > _MAX_WILDCARDS:
            raise InvalidInput(
                f"'{pattern[:80]}' is not a pattern such as team-a-*. Write one model's name, with "
                f"up to {_MAX_WILDCARDS} '*' that each stand for any text.",
                "invalid_pattern",
            )
    return patterns
