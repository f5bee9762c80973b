"""The service as a command sees it: JSON, or a Failure with one line to show."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import httpx

from enginesmith.cli.exits import Exit, Failure, mistake
from enginesmith.cli.flags import ServerFlags

Document = dict[str, Any]

# The server bounds each of its own waits, and a build's log may be silent for an hour.
_TIMEOUT = httpx.Timeout(10, read=None, write=300)
_QUICK = httpx.Timeout(10, read=60)
_EXITS = {401: Exit.NOT_ALLOWED, 403: Exit.NOT_ALLOWED, 404: Exit.NOT_FOUND, 409: Exit.FAILED}
_PAGE = 1000
_ID_LENGTH = 32
_SHORTEST_ID = 4


class Server:
    def __init__(self, flags: ServerFlags, trust_env: bool = True) -> None:
        """Without `trust_env`, no proxy that the environment names is used."""
        address, key = flags.url.strip(), flags.key.strip()
        if not (key.isascii() and key.isprintable()):
            raise mistake("The key holds a character that no key has. Check --key.")
        try:
            url = httpx.URL(address if "://" in address else f"http://{address}")
            if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65_535:
                raise httpx.InvalidURL("no host")
        except (httpx.InvalidURL, ValueError):
            raise mistake("--url is not an address such as http://127.0.0.1:8000.") from None
        self.address = str(url.copy_with(userinfo=b"")).rstrip("/")
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(
            base_url=url, headers=headers, timeout=_TIMEOUT, trust_env=trust_env
        )

    @contextmanager
    def stream(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        try:
            with self.http.stream(method, path, **options) as response:
                if not response.is_success:
                    response.read()
                    raise self._refusal(response)
                yield response
        except httpx.RequestError as error:
            never = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
            cause = str(error).rstrip(".") or type(error).__name__
            message = (
                f"{'Cannot reach' if never else 'Lost'} the server at {self.address} ({cause}). "
                "Is it running? --url or ENGINESMITH_URL names another."
            )
            raise Failure(Exit.UNAVAILABLE, message, "unreachable") from None

    def call(self, method: str, path: str, **options: Any) -> Document:
        with self.stream(method, path, **options) as response:
            response.read()
        with suppress(ValueError):
            document = {} if response.status_code == 204 else response.json()
            if isinstance(document, dict):
                return document
        raise self._stranger(response)

    def get(self, path: str, **parameters: Any) -> Document:
        stated = {name: value for name, value in parameters.items() if value}
        return self.call("GET", path, params=stated, timeout=_QUICK)

    def items(self, path: str, limit: int = _PAGE, **parameters: Any) -> Iterator[Document]:
        page: Mapping[str, Any] = {"next": ""}
        while page["next"] is not None:
            page = self.get(path, limit=min(limit, _PAGE), cursor=page["next"], **parameters)
            yield from page["items"]

    def find_builds(self, reference: str) -> list[Document]:
        """Newest first, for MODEL, MODEL:VERSION, a build's id or the start of one."""
        name, version = split_version(reference)
        try:
            found: list[Document] = self.get(model_path(name, version))["builds"]
        except Failure as failure:
            is_id = re.fullmatch(f"[0-9a-f]{{{_SHORTEST_ID},{_ID_LENGTH}}}", name.lower())
            if failure.status != Exit.NOT_FOUND or version or not is_id:
                raise
            if len(name) == _ID_LENGTH:
                return [self.get(f"/builds/{name.lower()}")]
            found = [one for one in self.items("/builds") if one["id"].startswith(name.lower())]
            if len(found) > 1:
                raise mistake(f"{len(found)} builds start with '{name}'. Give more.") from None
        if not found:
            raise Failure(Exit.NOT_FOUND, f"There is no model or build '{name}'.", "unknown_build")
        return found

    def _refusal(self, response: httpx.Response) -> Failure:
        try:
            body = response.json()
            message, code = str(body["error"]), body["code"]
        except (ValueError, KeyError, TypeError):
            return self._stranger(response)
        status = _EXITS.get(response.status_code, Exit.MISTAKE)
        if response.is_server_error or response.status_code in (408, 429):
            status = Exit.UNAVAILABLE
        if response.status_code == 401:
            message = "The server needs a valid key. Give it as --key or ENGINESMITH_KEY."
        return Failure(status, message, code, **body)

    def _stranger(self, response: httpx.Response) -> Failure:
        message = (
            f"{self.address} answered {response.status_code} {response.reason_phrase}, but not as "
            "enginesmith does. Check --url, and any proxy in front of the server."
        )
        return Failure(Exit.UNAVAILABLE, message, "unexpected_reply")


def split_version(reference: str) -> tuple[str, int | None]:
    match = re.fullmatch(r"(\w[\w.-]*)(?::([1-9]\d{0,8}))?", reference.strip(), re.ASCII)
    if match is None:
        raise mistake(f"'{reference}' is not a name such as resnet50, or resnet50:2 for a version.")
    return match[1], int(match[2]) if match[2] else None


def model_path(name: str, version: int | None = None) -> str:
    return f"/models/{name}" + (f"/versions/{version}" if version else "")


def serving_build(model: Document, version: int | None) -> Document:
    """The build that answers requests or, failing that, the newest that has an engine."""
    number = version or model["live_version"]
    serving = [one["serving"]["build"] for one in model["versions"] if one["version"] == number]
    builds: list[Document] = [b for b in model["builds"] if number in (None, b["version"])]
    if not builds:
        message = f"Model '{model['name']}' has no version {number}."
        raise Failure(Exit.NOT_FOUND, message, "unknown_version")
    return max(builds, key=lambda build: (build["id"] in serving, build["state"] == "succeeded"))
