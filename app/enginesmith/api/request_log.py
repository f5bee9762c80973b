"""Logs, counts and traces inference requests that have ended, with nothing of their content."""

import asyncio
import logging
import traceback
from collections import Counter
from contextvars import Context
from datetime import UTC, datetime

from enginesmith.api.counts import Counts
from enginesmith.api.inference.route_table import RouteTable
from enginesmith.api.request_spans import EndedRequest, span_of
from enginesmith.ipc.recent_requests import NotedRequest
from enginesmith.system.settings import Settings
from enginesmith.system.traces import Traces

log = logging.getLogger(__name__)

# This status is never sent. It is counted and logged, as nginx does.
CLIENT_HUNG_UP, HUNG_UP_CODE = 499, "client_hung_up"

_WINDOW_SECONDS = 10
# In one window: the lines for one model and cause, and the lines in all.
_MOST_ALIKE, _MOST_LINES = 10, 100


class RequestLog:
    def __init__(
        self, settings: Settings, routes: RouteTable, counts: Counts, traces: Traces | None
    ) -> None:
        self._routes, self._counts, self.traces = routes, counts, traces
        self._slow_seconds = settings.slow_ms / 1000
        self._limit = _LineLimit()
        notes_all = traces is not None or log.isEnabledFor(logging.DEBUG)
        # A request that is answered sooner need not be noted.
        self.noted_from_seconds = 0.0 if notes_all else self._slow_seconds

    def note(self, ended: EndedRequest) -> None:
        """Counts a refusal that no model has counted, and traces, lists and logs the request."""
        stages, code = ended.stages, ended.code
        model, version = stages.served or self._meant_for(ended)
        if model and version and code and code != HUNG_UP_CODE and not stages.served:
            self._counts.usage[model][version].record_failure(code, stages.seconds)
        trace_id = None
        is_notable = code is not None or stages.seconds >= self._slow_seconds
        kind = "failed" if code else "slow" if is_notable else "usual"
        if self.traces and self.traces.admits(ended.headers, kind):
            span = span_of(ended, model, version)
            trace_id = self.traces.send(span, ended.headers, is_request=True)
        if not (is_notable or log.isEnabledFor(logging.DEBUG)):
            return
        fields = {
            "model": model,
            "version": version,
            "status": ended.status,
            "code": code,
            "key": ended.caller and ended.caller.name,
            "client": ended.client,
            "ms": round(stages.seconds * 1000, 3),
            "stages": {name: round(spent, 3) for name, spent in stages.by_name().items()},
            "trace_id": trace_id,
        }
        if model and is_notable:
            self._counts.recent.add(
                NotedRequest(datetime.now(UTC), ended.id, route=ended.path, **fields)  # type: ignore[arg-type]
            )
        level, message = logging.DEBUG, "request"
        if is_notable and self._limit.admits(model, code):
            level = logging.INFO if 400 <= ended.status < 500 else logging.WARNING
            message = f"{kind} request"
        known = {name: value for name, value in fields.items() if value is not None}
        extra = {"fields": {"method": ended.method, "path": ended.path, **known}}
        log.log(level, message, extra=extra | {"traceback": ended.traceback})

    def _meant_for(self, ended: EndedRequest) -> tuple[str | None, int | None]:
        """Finds the version that a request would have reached, if its key may see the model."""
        named = (part if isinstance(part, int | str) else "" for part in ended.stages.named)
        model, version = (str(part).strip() for part in named)
        if ":" in model:
            model, _, version = model.partition(":")
        routes = self._routes.models.get(model) if ended.caller else None
        if not (routes and routes.versions):
            return None, None
        found = {str(number): number for number in routes.versions}.get(version)
        return model, found or routes.live_version or max(routes.versions)


def traceback_without_messages(error: BaseException) -> str:
    """Tells where an error and its causes were raised. Their messages may quote a request."""
    parts = []
    told: traceback.TracebackException | None = traceback.TracebackException.from_exception(error)
    cause: BaseException | None = error
    while told and cause:
        frames = "".join(told.stack.format())
        parts.append(f"Traceback (most recent call last):\n{frames}{type(cause).__qualname__}")
        told, cause = told.__cause__ or told.__context__, cause.__cause__ or cause.__context__
    return "\n".join(reversed(parts))


class _LineLimit:
    """Bounds the log's rate, so that a flood of one kind neither fills it nor hides other kinds."""

    def __init__(self) -> None:
        self._logged: Counter[tuple[str | None, str | None]] = Counter()
        self._left_out: Counter[str] = Counter()

    def admits(self, model: str | None, code: str | None) -> bool:
        if not self._logged:
            # In an empty context, or the summary would bear this request's id.
            loop = asyncio.get_running_loop()
            loop.call_later(_WINDOW_SECONDS, self._end_window, context=Context())
        if self._logged[model, code] >= _MOST_ALIKE or self._logged.total() >= _MOST_LINES:
            self._left_out[code or "slow"] += 1
            return False
        self._logged[model, code] += 1
        return True

    def _end_window(self) -> None:
        if self._left_out:
            message = f"{self._left_out.total()} more requests were slow or failed, and not logged"
            log.warning(message, extra={"fields": {"causes": dict(self._left_out)}})
        self._logged.clear()
        self._left_out.clear()
