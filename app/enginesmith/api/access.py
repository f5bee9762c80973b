"""Who may call what."""

import re
from collections.abc import Iterable, Mapping

from enginesmith.api.other_sites import OtherSites
from enginesmith.core.errors import Forbidden, Unauthorized
from enginesmith.core.keys import FROM_ENVIRONMENT, NO_KEY, Key, Role, digest_of
from enginesmith.system.settings import Settings

# Each is matched against "METHOD path".
_OPEN = re.compile(r"(GET|HEAD) (/|/console/.*|/docs(/[^/]+)?|(/v2)?/health/(live|ready))")
# Besides every inference.
_FOR_INFER_KEYS = re.compile(
    r"POST /v2/repository/index"
    r"|(GET|HEAD|POST) /(v1|tei|v2/(system|cuda)sharedmemory)/.+"
    r"|(GET|HEAD) (/whoami|/metrics|/v2/?|/v2/models/.+|/models(/[^/]+(/versions/[^/]+)?)?)"
)


def needs_no_key(method: str, path: str) -> bool:
    return _OPEN.fullmatch(f"{method} {path}") is not None


class Access:
    def __init__(self, settings: Settings) -> None:
        # Looked up by digest, so the time that it takes tells nothing of a secret.
        self._from_environment = _keys("infer", settings.infer_keys) | _keys(
            "admin", settings.admin_keys
        )
        self._other_sites = OtherSites(settings)

    def check(
        self,
        method: str,
        path: str,
        headers: Mapping[bytes, bytes],
        named: Mapping[str, Key],
        is_inference: bool,
    ) -> Key:
        """Finds the caller's key, or refuses. `named` holds the catalog's keys, by digest."""
        if method != "POST" and needs_no_key(method, path):
            return NO_KEY
        if not (self._from_environment or named):
            self._other_sites.refuse(path, headers)
            return NO_KEY
        scheme, _, secret = headers.get(b"authorization", b"").strip().partition(b" ")
        digest = digest_of(secret.strip())
        key = self._from_environment.get(digest) or named.get(digest)
        if scheme.lower() != b"bearer" or key is None:
            raise Unauthorized("This needs a valid key, sent as 'Authorization: Bearer KEY'.")
        if key.role != "admin" and not (
            is_inference or _FOR_INFER_KEYS.fullmatch(f"{method} {path}")
        ):
            raise Forbidden(
                "This key may only infer, and read model metadata and /metrics. Use an admin key."
            )
        if not key.manages_keys and path.startswith("/keys"):
            raise Forbidden("Only an admin key with no limit to models may manage keys.")
        return key


def _keys(role: Role, secrets: Iterable[str]) -> dict[str, Key]:
    digests = enumerate((digest_of(secret.encode()) for secret in secrets), 1)
    prefix = FROM_ENVIRONMENT if role == "admin" else f"{FROM_ENVIRONMENT}{role}:"
    return {one: Key(f"{prefix}{place}", role, digest=one) for place, one in digests}
