"""Traces an attempt at a build, under the request that queued it."""

import time
from collections.abc import Sequence

from enginesmith.catalog.records import BuildRecord
from enginesmith.system.traces import Span, Traces


def trace_attempt(
    traces: Traces, build: BuildRecord, phases: Sequence[tuple[str, float]], error: str | None
) -> None:
    """Sends the attempt's span, with one for each phase. `phases` holds the start of each."""
    if build.attempt == 1:
        # Another host's clock may have dated the build.
        phases = [("queued", min(build.created_at.timestamp(), phases[0][1])), *phases]
    ends = [*(start for _, start in phases[1:]), time.time()]
    children = [Span(name, start, end) for (name, start), end in zip(phases, ends, strict=True)]
    attributes: dict[str, str | int] = {
        "enginesmith.model": build.model,
        "enginesmith.version": build.version,
        "enginesmith.build": build.id,
        "enginesmith.backend": build.backend,
        "enginesmith.attempt": build.attempt,
    }
    span = Span(f"build {build.model}", phases[0][1], ends[-1], attributes, error, children)
    headers = {"traceparent": build.traceparent} if build.traceparent else {}
    traces.send(span, headers, is_request=False)
