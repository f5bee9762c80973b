"""With no key set, only this stops a page in the user's browser from driving the service."""

import fnmatch
import functools
import ipaddress
import re
from collections.abc import Mapping

from enginesmith.core.errors import Forbidden
from enginesmith.core.keys import ORIGINS_OF_ANY_SITE
from enginesmith.system.settings import Settings

# The one GET with an effect: it starts a load, which may evict other engines.
_LOADS_AN_ENGINE = re.compile(r"/v2/models/.+/ready/?")


class OtherSites:
    def __init__(self, settings: Settings) -> None:
        origins = {origin.lower().rstrip("/") for origin in settings.cors_origins}
        # `serve` does not start with these and no key, but another host may revoke the last one.
        self._origins = origins - ORIGINS_OF_ANY_SITE
        self._hosts = [host.lower() for host in (*settings.allowed_hosts, settings.host)]
        self._is_our_host = functools.lru_cache(64)(self._check_host)

    def refuse(self, path: str, headers: Mapping[bytes, bytes]) -> None:
        """Raises Forbidden if a page of a site that is not allowed may have sent the request."""
        host = headers.get(b"host", b"")
        if not self._is_our_host(host):
            raise Forbidden(
                f"With no key set, the service does not answer to the name '{_text(host)[:80]}'. "
                "Add it to ENGINESMITH_ALLOWED_HOSTS, or set keys.",
                "host_not_allowed",
            )
        if b"origin" in headers:
            origin = _text(headers[b"origin"])
            if origin.partition("://")[2] != _text(host) and origin not in self._origins:
                raise Forbidden(
                    f"With no key set, pages from '{origin[:80]}' may not use the service. "
                    "Add that origin to ENGINESMITH_CORS_ORIGINS.",
                    "origin_not_allowed",
                )
        elif _may_be_embedded(path, headers):
            raise Forbidden(
                "With no key set, the service answers no link, image or frame of another site. "
                "Send this request from the console at /, or from a program such as curl.",
                "origin_not_allowed",
            )

    def _check_host(self, header: bytes) -> bool:
        """Tells whether the Host header names this machine.

        A site can point a name of its own at this machine, but no address or local name.
        """
        name = re.sub(r":\d*$", "", _text(header)).strip("[]")
        try:
            ipaddress.ip_address(name)
        except ValueError:
            is_local = "." not in name or name.endswith(".localhost")
            return is_local or any(fnmatch.fnmatchcase(name, allowed) for allowed in self._hosts)
        return True


def _may_be_embedded(path: str, headers: Mapping[bytes, bytes]) -> bool:
    """Tells whether another site's link, image or frame, which has no Origin, may be behind it."""
    if site := headers.get(b"sec-fetch-site"):
        return site not in (b"same-origin", b"none")
    # Browsers send that header only to HTTPS and loopback addresses. Elsewhere a page can also
    # hide its Referer, but cannot forge one, or change the User-Agent, which always has "Gecko".
    if b"Gecko" in headers.get(b"user-agent", b"") and _LOADS_AN_ENGINE.fullmatch(path):
        referring_host = headers.get(b"referer", b"").split(b"/")[2:3]
        return referring_host != [headers.get(b"host")]
    return False


def _text(header: bytes) -> str:
    return header.decode("latin-1").lower()
