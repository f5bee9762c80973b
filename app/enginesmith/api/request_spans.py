"""Describes an inference request that has ended, and makes its trace's spans."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from enginesmith.api.stages import Stages
from enginesmith.core.keys import Key
from enginesmith.system.traces import Span

GRPC = "gRPC"


@dataclass
class EndedRequest:
    id: str
    stages: Stages
    # HTTP's method and path, or GRPC and the name of the call.
    method: str
    path: str
    status: int
    # None if it was answered.
    code: str | None
    # None if its key was refused.
    caller: Key | None
    client: str | None
    # Only for the trace's context, so empty if traces are off.
    headers: Mapping[str, str]
    # Where the service itself failed, if it did.
    traceback: str | None = None


def span_of(ended: EndedRequest, model: str | None, version: int | None) -> Span:
    """Makes the request's span from its stages, so a request under way does nothing for a trace."""
    attributes: dict[str, str | int | None] = {
        "enginesmith.request_id": ended.id,
        "enginesmith.key": ended.caller.name if ended.caller else None,
        "client.address": ended.client,
    }
    if ended.method == GRPC:
        attributes |= {"rpc.system": "grpc", "rpc.method": ended.path}
    else:
        attributes |= {
            "http.request.method": ended.method,
            "url.path": ended.path,
            "http.response.status_code": ended.status,
        }
    span = _span("infer", ended.stages, model, version, time.time() - time.monotonic())
    span.attributes, span.error = {**span.attributes, **attributes}, ended.code
    return span


def _span(verb: str, stages: Stages, model: str | None, version: int | None, epoch: float) -> Span:
    return Span(
        f"{verb} {model}" if model else verb,
        epoch + stages.started,
        epoch + stages.started + stages.seconds,
        {"enginesmith.model": model, "enginesmith.version": version},
        stages.code,
        _children(stages, epoch),
    )


def _children(stages: Stages, epoch: float) -> Iterator[Span]:
    """Lays the stages end to end, as only the total of each is known."""
    start = epoch + stages.started
    for name, milliseconds in stages.by_name().items():
        yield Span(name, start, start := start + milliseconds / 1000)
    for call in stages.calls or ():
        model, version = call.served or (None, None)
        yield _span("call", call, model, version, epoch)
