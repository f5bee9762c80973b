"""Requests to one server: its JSON or its error comes back, after any waits that it asks for."""

import itertools
import json
import os
import random
import re
import ssl
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any, Self

import httpx

from enginesmith.core.errors import BY_STATUS, InvalidInput, ServiceError, Unavailable

Document = dict[str, Any]

DEFAULT_URL = "http://127.0.0.1:8000"
PAGE = 1000

# The server bounds each of its own waits, and a build's log may be silent for an hour.
_TIMEOUT = httpx.Timeout(10, read=None, write=300, pool=None)
_QUICK = httpx.Timeout(10, read=60, pool=None)
_LONGEST_WAIT = 60.0


class Unreachable(Unavailable):
    """No answer came, or one that is not this service's."""

    default_code = "unreachable"


class Connection:
    def __init__(
        self,
        url: str = DEFAULT_URL,
        key: str | None = None,
        *,
        retries: int = 5,
        **http_options: Any,
    ) -> None:
        """Prepares a client of the service at `url`.

        `http_options` go to `httpx.Client`: `verify`, `proxy`, `timeout` and the like.
        """
        address, key = url.strip(), (key or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise InvalidInput("The key holds a character that no key has.", "invalid_key")
        try:
            base = httpx.URL(address if "://" in address else f"http://{address}")
            if base.scheme not in ("http", "https") or not base.host or (base.port or 0) > 65_535:
                raise httpx.InvalidURL("no host")
        except (httpx.InvalidURL, ValueError):
            message = f"The URL is not an address such as {DEFAULT_URL}."
            raise InvalidInput(message, "invalid_url") from None
        self.address = str(base.copy_with(userinfo=b"")).rstrip("/")
        self._read_timeout = http_options.get("timeout", _QUICK)
        http_options.setdefault("timeout", _TIMEOUT)
        if isinstance(trusted := http_options.get("verify"), str | os.PathLike):
            http_options["verify"] = trusting(os.fspath(trusted))
        self.http = httpx.Client(base_url=base, **http_options)
        if key:
            self.http.headers["Authorization"] = f"Bearer {key}"
        self._retries = retries

    def close(self) -> None:
        self.http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def stream(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        """Yields a successful response, with its body unread. `options` are those of httpx."""
        try:
            for attempt in itertools.count():
                with self.http.stream(method, path, **options) as response:
                    if response.is_success:
                        yield response
                        return
                    response.read()
                seconds = _asked_wait(response)
                if seconds is None or attempt >= self._retries:
                    raise self._refusal(response)
                # Or clients that were refused together would all return together.
                time.sleep(seconds * random.uniform(1, 1.25))
        except httpx.RequestError as error:
            raise _unreachable(self.address, error) from None

    def call(self, method: str, path: str, **options: Any) -> Any:
        """Returns the JSON of any route."""
        if "json" in options:
            options["content"] = ENCODER.encode(options.pop("json"))
            options["headers"] = {"Content-Type": "application/json", **options.get("headers", {})}
        with self.stream(method, path, **options) as response:
            response.read()
        with suppress(ValueError):
            document = {} if response.status_code == 204 else response.json()
            if isinstance(document, dict | list):
                return document
        raise self._stranger(response)

    def post_for_events(self, path: str, **options: Any) -> Iterator[Document]:
        """Yields the JSON of each server-sent event that a POST brings, or raises its error."""
        headers = {"Accept": "text/event-stream"}
        with self.stream("POST", path, headers=headers, **options) as response:
            unread = bytearray()
            for chunk in response.iter_bytes():
                start = max(len(unread) - 1, 0)
                unread += chunk
                while (end := unread.find(b"\n\n", start)) >= 0:
                    head, _, data = unread[:end].partition(b"data: ")
                    del unread[: end + 2]
                    start, event = 0, json.loads(data)
                    if head.startswith(b"event: error"):
                        raise as_error(
                            event.pop("status"), event.pop("error"), event.pop("code"), event
                        )
                    yield event
            if unread:
                raise self._stranger(response)

    def get(self, path: str, **parameters: Any) -> Any:
        stated = {name: value for name, value in parameters.items() if value}
        return self.call("GET", path, params=stated, timeout=self._read_timeout)

    def items(self, path: str, limit: int = PAGE, **parameters: Any) -> Iterator[Any]:
        """Yields all of a list, fetched `limit` at a time."""
        page: Mapping[str, Any] = {"next": ""}
        while page["next"] is not None:
            page = self.get(path, limit=min(limit, PAGE), cursor=page["next"], **parameters)
            yield from page["items"]

    def _refusal(self, response: httpx.Response) -> ServiceError:
        try:
            body = dict(response.json())
            message, code = str(body.pop("error")), str(body.pop("code"))
        except (ValueError, KeyError, TypeError):
            return self._stranger(response)
        return as_error(response.status_code, message, code, body)

    def _stranger(self, response: httpx.Response) -> Unreachable:
        message = (
            f"{self.address} answered {response.status_code} {response.reason_phrase}, but not as "
            "enginesmith does. Check the URL, and any proxy in front of the server."
        )
        return Unreachable(message, "unexpected_reply")


def _unreachable(address: str, error: httpx.RequestError) -> Unreachable:
    cause = str(error).rstrip(".") or type(error).__name__
    if "CERTIFICATE_VERIFY_FAILED" in cause:
        message = f"The certificate of {address} is not trusted ({cause})."
        return Unreachable(message, "untrusted_certificate")
    never = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
    advice = "Is it running?"
    if never and cause.startswith("[SSL"):
        advice = "If it serves no TLS, use http://."
    elif not never and address.startswith("http:"):
        # A TLS port accepts the connection, and closes it without a word.
        advice += " If it serves TLS, use https://."
    message = f"{'Cannot reach' if never else 'Lost'} the server at {address} ({cause})."
    return Unreachable(f"{message} {advice}")


def as_error(status: int, message: str, code: str, details: Document) -> ServiceError:
    error = BY_STATUS.get(status, ServiceError)(message, code)
    error.status, error.details = status, details
    return error


def trusting(authorities: str) -> ssl.SSLContext:
    """Makes a TLS context that trusts the certificates in a PEM file or a folder, and no others."""
    path = os.path.expanduser(authorities.strip())
    try:
        if os.path.isdir(path):
            return ssl.create_default_context(capath=path)
        return ssl.create_default_context(cafile=path)
    except OSError as error:
        message = f"Cannot read PEM certificates from {path}: {error.strerror}."
        raise InvalidInput(message, "invalid_certificate") from None


def from_numpy(value: Any) -> Any:
    """Converts NumPy's numbers and arrays, which `json` does not know, as sizes often come from
    them."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"A {type(value).__name__} cannot be sent as JSON.")
    return value.tolist()


# As httpx writes JSON, which takes no `default`.
ENCODER = json.JSONEncoder(
    ensure_ascii=False, separators=(",", ":"), allow_nan=False, default=from_numpy
)


def segment(name: str) -> str:
    """Checks a name as part of a path, where a slash in it would reach another route."""
    if not re.fullmatch(r"\w[\w.-]*", name.strip(), re.ASCII):
        raise InvalidInput(f"'{name[:80]}' is not a name such as resnet50.", "invalid_name")
    return name.strip()


def model_path(name: str, version: int | None = None) -> str:
    path = f"/models/{segment(name)}"
    return path if version is None else f"{path}/versions/{int(version)}"


def _asked_wait(response: httpx.Response) -> float | None:
    """Returns the seconds that a 429 or a 503 asks to wait.

    Only these two statuses say that the request was not carried out.
    """
    text = response.headers.get("retry-after", "").strip()
    if response.status_code not in (429, 503) or not text:
        return None
    try:
        is_number = re.fullmatch(r"\d+(\.\d+)?", text)
        seconds = (
            float(text) if is_number else parsedate_to_datetime(text).timestamp() - time.time()
        )
    except ValueError:
        return None
    return max(seconds, 0) if seconds <= _LONGEST_WAIT else None
