"""The gRPC service. Each call does what an HTTP route does, with that route's rights."""

import asyncio
import itertools
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import grpc
from google.protobuf import json_format, message_factory
from grpc import StatusCode
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from pydantic import BaseModel
from tritonclient.grpc import service_pb2

from enginesmith.api.access import Access
from enginesmith.api.grpc.inference import StreamWriter, answer_stream, model_infer
from enginesmith.api.grpc.wire import InferRequest, parse, parse_infer_request
from enginesmith.api.http.middleware import CLIENT_ID, as_refusal
from enginesmith.api.oip import metadata, repository, statistics
from enginesmith.api.oip.router import server_metadata
from enginesmith.api.oip.versions import parse_version
from enginesmith.api.request_log import CLIENT_HUNG_UP, HUNG_UP_CODE
from enginesmith.api.request_spans import GRPC, EndedRequest
from enginesmith.api.services import Services
from enginesmith.api.stages import Stages
from enginesmith.core.errors import Conflict, NotFound, ServiceError, Unavailable
from enginesmith.core.keys import CALLER
from enginesmith.system.logs import REQUEST_ID

Handler = Callable[[Services, Any], Awaitable[Any]]

_SERVICE = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
_STATUSES = {
    401: StatusCode.UNAUTHENTICATED,
    403: StatusCode.PERMISSION_DENIED,
    404: StatusCode.NOT_FOUND,
    409: StatusCode.FAILED_PRECONDITION,
    413: StatusCode.RESOURCE_EXHAUSTED,
    422: StatusCode.INVALID_ARGUMENT,
    429: StatusCode.RESOURCE_EXHAUSTED,
    503: StatusCode.UNAVAILABLE,
    504: StatusCode.DEADLINE_EXCEEDED,
}
# Clients refuse trailers of more than 8 KiB, and a character may take twelve bytes there.
_MESSAGE_CHARACTERS = 600
_INFER = "POST /infer"
_READ = "GET /v2"


def _model(message: Any) -> tuple[str, int | None]:
    return message.name, parse_version(message.name, message.version or None)


async def _model_ready(services: Services, message: Any) -> object:
    try:
        return {"ready": (await metadata.model_ready(services, *_model(message))).ready}
    except (NotFound, Conflict, Unavailable):
        return {"ready": False}


async def _config(services: Services, message: Any) -> object:
    config = await metadata.model_config(services, *_model(message))
    return {"config": config.model_dump(exclude_none=True)}


async def _statistics(services: Services, message: Any) -> object:
    if not message.name:
        return await statistics.all_statistics(services)
    return await statistics.model_statistics(services, *_model(message))


async def _index(services: Services, message: Any) -> object:
    return {"models": [entry.model_dump() for entry in repository.index(services, message.ready)]}


def _always(**reply: object) -> Handler:
    async def answer(_services: Services, _message: Any) -> object:
        return reply

    return answer


# By name: the HTTP request whose rights it needs, and its handler. Others are unimplemented.
_CALLS: dict[str, tuple[str, Handler]] = {
    "ServerLive": ("GET /health/live", _always(live=True)),
    "ServerReady": ("GET /health/ready", _always(ready=True)),
    "ServerMetadata": (_READ, lambda _services, _message: server_metadata()),
    "ModelReady": (_READ, _model_ready),
    "ModelMetadata": (_READ, lambda services, m: metadata.model_metadata(services, *_model(m))),
    "ModelConfig": (_READ, _config),
    "ModelStatistics": (_READ, _statistics),
    "ModelInfer": (_INFER, model_infer),
    "RepositoryIndex": (_READ, _index),
    "RepositoryModelLoad": (
        "POST /v2/repository/models/NAME/load",
        lambda services, m: repository.load(services, m.model_name, m.parameters),
    ),
    "RepositoryModelUnload": (
        "POST /v2/repository/models/NAME/unload",
        lambda services, m: repository.unload(services, m.model_name),
    ),
    **{
        f"{kind}SharedMemory{call}": (_READ, _always())
        for kind in ("System", "Cuda")
        for call in ("Status", "Unregister")
    },
}


def _refuse(context: Any, error: ServiceError, stages: Stages | None = None) -> None:
    """Sets the error as the call's status.

    `context.abort` would keep its exception in a reference cycle, and the request with it.
    """
    context.set_code(_STATUSES.get(error.status, StatusCode.INTERNAL))
    context.set_details(error.message[:_MESSAGE_CHARACTERS])
    timing = [("server-timing", stages.server_timing().decode())] if stages else []
    named = [("x-request-id", request_id)] if (request_id := REQUEST_ID.get()) else []
    context.set_trailing_metadata((("enginesmith-code", error.code), *timing, *named))
    error.__traceback__ = None


class GrpcServer:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._access = Access(services.settings)
        self._id_prefix, self._calls = secrets.token_hex(4), itertools.count(1)
        options = [
            (
                "grpc.max_receive_message_length",
                min(services.settings.max_request_bytes, 2**31 - 1),
            ),
            ("grpc.so_reuseport", 1),
            # A picture's tensor then comes in one frame, with no wait for more window.
            ("grpc.http2.max_frame_size", 2**20),
            ("grpc.http2.lookahead_bytes", 2**20),
            # Or a client that keeps an idle channel alive would be dropped for its pings.
            ("grpc.keepalive_permit_without_calls", 1),
            ("grpc.http2.min_ping_interval_without_data_ms", 5000),
        ]
        self._server = grpc.aio.server(options=options)
        handlers = {method.name: self._handler(method) for method in _SERVICE.methods}
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(_SERVICE.full_name, handlers)]
        )
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)

    async def start(self, address: str) -> None:
        settings = self._services.settings
        if settings.ssl_certfile:
            key = Path(settings.ssl_keyfile or settings.ssl_certfile).read_bytes()
            chain = Path(settings.ssl_certfile).read_bytes()
            self._server.add_secure_port(address, grpc.ssl_server_credentials([(key, chain)]))
        else:
            self._server.add_insecure_port(address)
        await self._health.set(_SERVICE.full_name, health_pb2.HealthCheckResponse.SERVING)
        await self._server.start()

    async def stop_after(self, stopping: asyncio.Event) -> None:
        await stopping.wait()
        await self._health.enter_graceful_shutdown()
        await self._server.stop(self._services.settings.drain_seconds)

    def _handler(self, method: Any) -> Any:
        request = message_factory.GetMessageClass(method.input_type)
        reply = message_factory.GetMessageClass(method.output_type)
        read = parse_infer_request if method.name == "ModelInfer" else partial(parse, request)
        call = partial(self._call, method.name)

        async def unary(data: bytes, context: Any) -> Any:
            if method.name not in _CALLS:
                await context.abort(StatusCode.UNIMPLEMENTED, f"{method.name} is not supported.")
            sent = None
            try:
                result = await call(*_CALLS[method.name], context, sent := read(data))
            except ServiceError as error:
                if sent is None and method.name == "ModelInfer":
                    self._note_unreadable(method.name, context, error)
                _refuse(context, error, sent.stages if isinstance(sent, InferRequest) else None)
                return b""
            if isinstance(result, bytes):
                return result
            document = result.model_dump() if isinstance(result, BaseModel) else result
            message = json_format.ParseDict(document, reply(), ignore_unknown_fields=True)
            return message.SerializeToString()

        async def stream(sent: AsyncIterator[bytes], context: Any) -> None:
            writer = StreamWriter(self._services, context.write)
            infer = partial(call, _INFER, partial(model_infer, stream=writer), context)
            messages = (parse_infer_request(data) async for data in sent)
            try:
                await answer_stream(self._services, messages, infer, writer)
            except ServiceError as error:
                self._note_unreadable(method.name, context, error)
                _refuse(context, error)

        if method.client_streaming:
            return grpc.stream_stream_rpc_method_handler(stream)
        return grpc.unary_unary_rpc_method_handler(unary)

    async def _call(
        self, name: str, http_route: str, handler: Handler, context: Any, message: Any
    ) -> Any:
        """Checks the key and runs the handler.

        Each message of a stream comes this way, so that a revoked key ends there as well.
        """
        services, status, is_inference = self._services, 200, http_route is _INFER
        code = fault = None
        given = dict(context.invocation_metadata())
        REQUEST_ID.set(request_id := self._id_for(given))
        headers = {b"authorization": given.get("authorization", "").encode()}
        method, _, path = http_route.partition(" ")
        try:
            CALLER.set(self._access.check(method, path, headers, services.keys, is_inference))
            return await handler(self._services, message)
        except asyncio.CancelledError:
            status, code = CLIENT_HUNG_UP, HUNG_UP_CODE
            raise
        except Exception as error:
            refusal, fault = as_refusal(error, request_id, is_inference)
            status, code = refusal.status, refusal.code
            raise refusal from None
        finally:
            services.counts.replies[status] += 1
            noted_from = services.request_log.noted_from_seconds
            if is_inference and (code or message.stages.seconds >= noted_from):
                message.stages.named = message.message.model_name, message.message.model_version
                self._note(name, context, message.stages, status, code, fault)

    def _id_for(self, given: dict[str, Any]) -> str:
        if (own := given.get("x-request-id")) and CLIENT_ID.fullmatch(own.encode()):
            return str(own)
        return f"{self._id_prefix}-{next(self._calls):x}"

    def _note_unreadable(self, name: str, context: Any, error: ServiceError) -> None:
        REQUEST_ID.set(self._id_for(dict(context.invocation_metadata())))
        self._services.counts.replies[error.status] += 1
        self._note(name, context, Stages(), error.status, error.code)

    def _note(
        self,
        name: str,
        context: Any,
        stages: Stages,
        status: int,
        code: str | None,
        fault: str | None = None,
    ) -> None:
        if code:
            stages.stop()
        ended = EndedRequest(
            id=REQUEST_ID.get() or "",
            stages=stages,
            method=GRPC,
            path=name,
            status=status,
            code=code,
            caller=None if status in (401, 403) else CALLER.get(),
            client=_address_in(context.peer()),
            headers=dict(context.invocation_metadata()),
            traceback=fault,
        )
        self._services.request_log.note(ended)


def _address_in(peer: str) -> str | None:
    """Takes the host out of a peer such as `ipv4:10.0.0.7:5123` or `ipv6:%5B::1%5D:5123`."""
    return unquote(peer).partition(":")[2].rpartition(":")[0].strip("[]") or None
