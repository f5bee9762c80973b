"""Sends finished spans to an OpenTelemetry collector, if the environment names one."""

import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opentelemetry.context import Context
    from opentelemetry.sdk.trace.export import SpanExporter

log = logging.getLogger(__name__)

# The header of the request that is being handled, for the builds that it queues.
TRACEPARENT: ContextVar[str | None] = ContextVar("traceparent", default=None)

_LAST_EXPORT_SECONDS = 2.0
# The most requests of each kind, in a second, that are traced with no traceparent. A request's
# spans take more CPU time than a small request does.
MOST_UNASKED = 50


@dataclass
class Span:
    name: str
    # In seconds since the epoch.
    start: float
    end: float
    # Those that are None are left out.
    attributes: Mapping[str, str | int | None] = field(default_factory=dict)
    # An error's code. Its message is never sent, as it may quote a request.
    error: str | None = None
    # These are read only if the trace is sampled.
    children: Iterable["Span"] = ()


def open_traces(version: str) -> "Traces | None":
    """Returns None if traces are off, or cannot be sent.

    Platforms set these variables for every program, so a mistake in them does not stop this one.
    """
    is_off = _word("OTEL_SDK_DISABLED") == "true" or _word("OTEL_TRACES_EXPORTER") == "none"
    if is_off or not _exporter_setting("ENDPOINT"):
        return None
    try:
        return Traces(version)
    except ImportError:
        log.warning("No traces are sent: they need `pip install 'enginesmith[otel]'`.")
    except ValueError as error:
        log.warning("No traces are sent, as an OTEL_* variable is wrong: %s", error)
    return None


class Traces:
    """Exports spans through a provider of its own, so that no library is traced along with it."""

    def __init__(self, version: str) -> None:
        from opentelemetry import propagate, trace
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        self._extract, self._api = propagate.extract, trace
        self._parent_headers = propagate.get_global_textmap().fields - {"baggage", "tracestate"}
        self._has_own_sampler = bool(_word("OTEL_TRACES_SAMPLER"))
        self._second, self._unasked = 0, Counter[str]()
        ours = Resource.create({"service.name": "enginesmith", "service.version": version})
        resource = ours.merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        # It exports on a thread, and drops spans once its queue is full.
        self._provider.add_span_processor(BatchSpanProcessor(_exporter()))
        self._tracer = self._provider.get_tracer("enginesmith", version)

    def admits(self, headers: Mapping[str, str], kind: str) -> bool:
        """Bounds the traces that neither their client nor the operator's sampler decides on."""
        if self._has_own_sampler or not self._parent_headers.isdisjoint(headers):
            return True
        if (second := int(time.monotonic())) != self._second:
            self._second, self._unasked = second, Counter()
        self._unasked[kind] += 1
        return self._unasked[kind] <= MOST_UNASKED

    def send(self, span: Span, headers: Mapping[str, str], is_request: bool) -> str | None:
        """Queues a span under the one that `headers` name. Returns its trace's id, if sampled."""
        return self._send(span, self._extract(headers), is_request)

    def close(self) -> None:
        """Sends what is left, but does not wait long for a collector that is away."""
        closing = threading.Thread(target=self._provider.shutdown, daemon=True)
        closing.start()
        closing.join(_LAST_EXPORT_SECONDS)

    def _send(self, span: Span, parent: "Context", is_request: bool = False) -> str | None:
        api = self._api
        kind = api.SpanKind.SERVER if is_request else api.SpanKind.INTERNAL
        known = {name: value for name, value in span.attributes.items() if value is not None}
        sent = self._tracer.start_span(span.name, parent, kind, known, None, int(span.start * 1e9))
        if not sent.is_recording():
            return None
        if span.error:
            sent.set_attribute("error.type", span.error)
            sent.set_status(api.StatusCode.ERROR)
        for child in span.children:
            self._send(child, api.set_span_in_context(sent))
        sent.end(int(span.end * 1e9))
        return f"{sent.get_span_context().trace_id:032x}"


def _exporter() -> "SpanExporter":
    protocol = _exporter_setting("PROTOCOL") or "http/protobuf"
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter()
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter()
    raise ValueError(f"the protocol is '{protocol}', and must be http/protobuf or grpc.")


def _exporter_setting(name: str) -> str:
    return _word(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or _word(f"OTEL_EXPORTER_OTLP_{name}")


def _word(variable: str) -> str:
    return os.environ.get(variable, "").strip().lower()
