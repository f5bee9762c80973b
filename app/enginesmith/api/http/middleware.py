"""The outermost ASGI app: request ids, access, errors, and inference without the framework."""

import asyncio
import itertools
import logging
import re
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware

from enginesmith.answering.tensor_output import to_json
from enginesmith.api.access import Access
from enginesmith.api.http.errors import error_response
from enginesmith.api.http.request import SERVER_TIMING, HttpRequest
from enginesmith.api.oip.infer import INFER_PATH, handle_oip_infer
from enginesmith.api.request_log import CLIENT_HUNG_UP, HUNG_UP_CODE, traceback_without_messages
from enginesmith.api.request_spans import EndedRequest
from enginesmith.api.routes.infer import handle_infer
from enginesmith.api.services import Services
from enginesmith.api.text.openai import handle_embeddings, handle_rerank
from enginesmith.api.text.tei import TEI_PATH, handle_tei
from enginesmith.core.errors import ServiceError, as_service_error
from enginesmith.core.keys import CALLER
from enginesmith.system.logs import REQUEST_ID
from enginesmith.system.traces import TRACEPARENT

log = logging.getLogger(__name__)

CLIENT_ID = re.compile(rb"[\w.:-]{1,64}")
_TRACEPARENT = re.compile(rb"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")

Handler = Callable[[Services, HttpRequest], Awaitable[None]]
_BY_PATH: dict[str, Handler] = {
    "/infer": handle_infer,
    "/v1/embeddings": handle_embeddings,
    "/v1/rerank": handle_rerank,
    "/v2/rerank": handle_rerank,
}


class Middleware:
    def __init__(self, services: Services, framework: ASGIApp) -> None:
        self._services = services
        self._framework = framework
        self._access = Access(services.settings)
        trusted = list(services.settings.forwarded_allow_ips)
        self._apply_proxy_headers: Any = ProxyHeadersMiddleware(_do_nothing, trusted)
        self._id_prefix = secrets.token_hex(4).encode()
        self._requests = itertools.count(1)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        services = self._services
        http = HttpRequest(scope, receive, send, services.request_budget, services.reply_budget)
        if b"x-forwarded-for" in http.headers or b"x-forwarded-proto" in http.headers:
            await self._apply_proxy_headers(scope, receive, send)
        http.id = http.headers.get(b"x-request-id", b"")
        if not (http.id and CLIENT_ID.fullmatch(http.id)):
            http.id = b"%b-%x" % (self._id_prefix, next(self._requests))
        REQUEST_ID.set(request_id := http.id.decode())
        method, path = scope["method"], http.path
        code = fault = None
        handler = inference_handler(path) if method == "POST" else None
        try:
            CALLER.set(self._access.check(method, path, http.headers, services.keys, bool(handler)))
            if handler:
                services.routes.busy_poll.wake_runner()
                http.cancel_on_hang_up()
                await handler(self._services, http)
            else:
                parent = _TRACEPARENT.match(http.headers.get(b"traceparent", b"").strip())
                TRACEPARENT.set(parent[0].decode() if parent else None)
                await self._framework(scope, receive, http.send)
        except asyncio.CancelledError:
            if not http.status:
                http.status, code = CLIENT_HUNG_UP, HUNG_UP_CODE
            if code or http.sends_events:
                http.stages.stop()
        except Exception as error:
            refusal, fault = as_refusal(error, request_id, is_inference=handler is not None)
            code = refusal.code
            if http.sends_events:
                with suppress(asyncio.CancelledError):
                    problem = to_json(refusal.body() | {"status": refusal.status})
                    await http.send_event([problem], b"error")
                    await http.end_events()
            elif not http.status:
                http.release()
                response = error_response(refusal, path)
                if handler:
                    response.raw_headers.append((SERVER_TIMING, http.stages.server_timing()))
                with suppress(asyncio.CancelledError):
                    await response(scope, receive, http.send)
        finally:
            http.release()
        services.counts.replies[http.status] += 1
        if not handler:
            _log_other_request(http, code)
        elif code or http.stages.seconds >= services.request_log.noted_from_seconds:
            self._note_inference(http, code, fault)

    def _note_inference(self, http: HttpRequest, code: str | None, fault: str | None) -> None:
        request_log, headers = self._services.request_log, {}
        if found := INFER_PATH.fullmatch(http.path):
            http.stages.named = found[1], found[2] or ""
        elif found := TEI_PATH.fullmatch(http.path):
            # To show tokens runs no model, so it is in no model's counts.
            http.stages.named = "" if found["route"] == "tokenize" else found["model"], ""
        if request_log.traces:
            headers = {k.decode("latin-1"): v.decode("latin-1") for k, v in http.headers.items()}
        ended = EndedRequest(
            id=http.id.decode(),
            stages=http.stages,
            method="POST",
            path=http.path[:200],
            status=http.status,
            code=code,
            caller=None if http.status in (401, 403) else CALLER.get(),
            client=_client_of(http),
            headers=headers,
            traceback=fault,
        )
        request_log.note(ended)


async def _do_nothing(scope: object, receive: object, send: object) -> None:
    """Stands for the app behind uvicorn's middleware, which has changed the scope by then."""


def _client_of(http: HttpRequest) -> str | None:
    return client[0][:64] if (client := http.scope["client"]) else None


def _log_other_request(http: HttpRequest, code: str | None) -> None:
    # Reads are too many to log, unless they fail on our side.
    is_routine = http.scope["method"] in ("GET", "HEAD") and http.status < 500
    fields = {
        "method": http.scope["method"],
        "path": http.path[:200],
        "status": http.status,
        "ms": round((time.monotonic() - http.stages.started) * 1000, 2),
        "client": _client_of(http),
        **({"code": code} if code else {}),
    }
    log.log(logging.DEBUG if is_routine else logging.INFO, "request", extra={"fields": fields})


def inference_handler(path: str) -> Handler | None:
    if handler := _BY_PATH.get(path.removesuffix("/")):
        return handler
    if INFER_PATH.fullmatch(path):
        return handle_oip_infer
    return handle_tei if TEI_PATH.fullmatch(path) else None


def as_refusal(
    error: Exception, request_id: str, is_inference: bool
) -> tuple[ServiceError, str | None]:
    """Gives the error that the client gets and, for a fault in an inference, what to log of it."""
    fault = None
    if type(refusal := as_service_error(error)) is ServiceError:
        if is_inference:
            fault = traceback_without_messages(error)
        else:
            log.error("A request failed", exc_info=error)
        message = f"The service failed. Its log tells why, under request id {request_id}."
        refusal = ServiceError(message)
    # Frames refer back to their error, and so would keep the request's body.
    error.__traceback__ = error.__context__ = None
    return refusal, fault
