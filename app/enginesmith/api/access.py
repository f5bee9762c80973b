"""Who may call what."""

import fnmatch
import functools
import hashlib
import hmac
import ipaddress
import re
from collections.abc import Iterable, Mapping

from enginesmith.core.errors import Forbidden, Unauthorized
from enginesmith.system.settings import Settings

# Each is matched against "METHOD path".
_OPEN = re.compile(r"(GET|HEAD) (/|/console/.*|/docs(/[^/]+)?|(/v2)?/health/(live|ready))")
_FOR_INFER_KEYS = re.compile(
    r"POST (/infer|/v2/models/[^/]+(/versions/[^/]+)?/infer|/v2/repository/index)"
    r"|(GET|HEAD|POST) /(v1|tei)/.+"
    r"|(GET|HEAD) (/metrics|/v2/?|/v2/models/.+|/models(/[^/]+(/versions/[^/]+)?)?)"
)


class Access:
    def __init__(self, settings: Settings) -> None:
        self._admin = _digests(settings.admin_keys)
        self._infer = _digests(settings.infer_keys)
        self._origins = {origin.lower().rstrip("/") for origin in settings.cors_origins}
        self._hosts = [host.lower() for host in (*settings.allowed_hosts, settings.host)]
        self._is_our_host = functools.lru_cache(64)(self._check_host)

    def check(self, method: str, path: str, headers: Mapping[bytes, bytes]) -> None:
        request = f"{method} {path}"
        if _OPEN.fullmatch(request):
            return
        if not (self._admin or self._infer):
            self._refuse_other_sites(headers)
            return
        scheme, _, key = headers.get(b"authorization", b"").strip().partition(b" ")
        digest = hashlib.sha256(key.strip()).digest()
        is_admin, may_infer = _is_among(digest, self._admin), _is_among(digest, self._infer)
        if scheme.lower() != b"bearer" or not (is_admin or may_infer):
            raise Unauthorized("This needs a valid key, sent as 'Authorization: Bearer KEY'.")
        if not is_admin and not _FOR_INFER_KEYS.fullmatch(request):
            raise Forbidden(
                "This key may only infer, and read model metadata and /metrics. Use an admin key."
            )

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


def _digests(keys: Iterable[str]) -> list[bytes]:
    """Of equal length, so that comparing them does not tell a key's."""
    return [hashlib.sha256(key.encode()).digest() for key in keys]


def _is_among(digest: bytes, digests: list[bytes]) -> bool:
    return sum(hmac.compare_digest(digest, known) for known in digests) > 0


def _text(header: bytes) -> str:
    return header.decode("latin-1").lower()
