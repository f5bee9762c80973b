"""Who may call what."""

import fnmatch
import functools
import ipaddress
import re
from collections.abc import Iterable, Mapping

from enginesmith.core.errors import Forbidden, Unauthorized
from enginesmith.core.keys import NO_KEY, Key, Role, digest_of
from enginesmith.system.settings import Settings

# Each is matched against "METHOD path".
_OPEN = re.compile(r"(GET|HEAD) (/|/console/.*|/docs(/[^/]+)?|(/v2)?/health/(live|ready))")
_FOR_INFER_KEYS = re.compile(
    r"POST (/infer|/v2/models/[^/]+(/versions/[^/]+)?/infer|/v2/repository/index)"
    r"|(GET|HEAD|POST) /(v1|tei|v2/(system|cuda)sharedmemory)/.+"
    r"|(GET|HEAD) (/metrics|/v2/?|/v2/models/.+|/models(/[^/]+(/versions/[^/]+)?)?)"
)


class Access:
    def __init__(self, settings: Settings) -> None:
        # Looked up by digest, so the time that it takes tells nothing of a secret.
        self._from_environment = _keys("infer", settings.infer_keys) | _keys(
            "admin", settings.admin_keys
        )
        self._origins = {origin.lower().rstrip("/") for origin in settings.cors_origins}
        self._hosts = [host.lower() for host in (*settings.allowed_hosts, settings.host)]
        self._is_our_host = functools.lru_cache(64)(self._check_host)

    def check(
        self, method: str, path: str, headers: Mapping[bytes, bytes], named: Mapping[str, Key]
    ) -> Key:
        """Who calls. `named` holds the catalog's keys, by digest."""
        request = f"{method} {path}"
        if _OPEN.fullmatch(request):
            return NO_KEY
        if not (self._from_environment or named):
            self._refuse_other_sites(headers)
            return NO_KEY
        scheme, _, secret = headers.get(b"authorization", b"").strip().partition(b" ")
        digest = digest_of(secret.strip())
        key = self._from_environment.get(digest) or named.get(digest)
        if scheme.lower() != b"bearer" or key is None:
            raise Unauthorized("This needs a valid key, sent as 'Authorization: Bearer KEY'.")
        if key.role != "admin" and not _FOR_INFER_KEYS.fullmatch(request):
            raise Forbidden(
                "This key may only infer, and read model metadata and /metrics. Use an admin key."
            )
        if not key.manages_keys and path.startswith("/keys"):
            raise Forbidden("Only an admin key with no limit to models may manage keys.")
        return key

    def _refuse_other_sites(self, headers: Mapping[bytes, bytes]) -> None:
        """With no key, only this stops a page in the user's browser from driving the service."""
        host = headers.get(b"host", b"")
        if not self._is_our_host(host):
            raise Forbidden(
                f"With no key set, the service does not answer to the name '{_text(host)[:80]}'. "
                "Add it to ENGINESMITH_ALLOWED_HOSTS, or set keys.",
                "host_not_allowed",
            )
        if b"origin" in headers:
            origin = _text(headers[b"origin"])
            if origin.partition("://")[2] != _text(host) and not {origin, "*"} & self._origins:
                raise Forbidden(
                    f"Pages from '{origin[:80]}' may not use the service. "
                    "Add that origin to ENGINESMITH_CORS_ORIGINS.",
                    "origin_not_allowed",
                )

    def _check_host(self, header: bytes) -> bool:
        """A site can point a name of its own at this machine, but no address or local name."""
        name = re.sub(r":\d*$", "", _text(header)).strip("[]")
        try:
            ipaddress.ip_address(name)
        except ValueError:
            is_local = "." not in name or name.endswith(".localhost")
            return is_local or any(fnmatch.fnmatchcase(name, allowed) for allowed in self._hosts)
        return True


def _keys(role: Role, secrets: Iterable[str]) -> dict[str, Key]:
    numbered = enumerate(secrets, 1)
    return {digest_of(secret.encode()): Key(f"env:{place}", role) for place, secret in numbered}


def _text(header: bytes) -> str:
    return header.decode("latin-1").lower()
