"""What serves: from the catalog and the state of this host's engines. Pure functions."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from enginesmith.catalog.inventory import ModelStock, VersionStock
from enginesmith.catalog.records import ACTIVE_STATES, Build
from enginesmith.signature import Signature
from enginesmith.targets import Backend

ServingState = Literal["loading", "ready", "unloaded", "unavailable"]


@dataclass(frozen=True)
class EngineState:
    state: ServingState
    reason: str | None = None
    # Of its runner, when ready.
    address: str | None = None
    # It is unavailable although this host has the runtime for it.
    failed: bool = False


@dataclass(frozen=True)
class Route:
    """Where requests for one version go. With no `build`, none has succeeded."""

    state: ServingState
    reason: str | None = None
    build: str | None = None
    backend: Backend | None = None
    signature: Signature | None = None
    address: str | None = None
    # Why there is no build: "not_built" or "build_failed".
    code: str | None = None


@dataclass(frozen=True)
class ModelRoutes:
    live_version: int | None
    versions: dict[int, Route]
    # Builds on their way in, and why others could not be loaded.
    loading: list[str] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)


def route_model(
    model: ModelStock, state_of: Callable[[Build], EngineState], previous_live: int | None
) -> tuple[ModelRoutes, list[Build]]:
    """The routes, and the builds that should be loaded to replace ones that still serve."""
    routes, wanted, successors = {}, {}, []
    for number, version in model.versions.items():
        routes[number], best = _route_version(version, state_of)
        if best:
            wanted[number] = best
            if best.id != routes[number].build:
                successors.append(best)

    # A pin holds at once: whoever rolls back wants no more answers from the other version.
    live = model.pinned_version or max(wanted, default=None)
    ready = {number for number, route in routes.items() if route.state == "ready"}
    if live and not model.pinned_version and live not in ready and previous_live in ready:
        successors.append(wanted[live])
        live = previous_live

    states = {b.id: state_of(b) for version in model.versions.values() for b in version.engines}
    loading = [build for build, state in states.items() if state.state == "loading"]
    failures = {build: state.reason or "" for build, state in states.items() if state.failed}
    return ModelRoutes(live, routes, loading, failures), successors


def _route_version(
    version: VersionStock, state_of: Callable[[Build], EngineState]
) -> tuple[Route, Build | None]:
    """Its route, and the build that ought to serve it."""
    engines = [build for build in version.engines if version.active_build in (None, build.id)]
    if not engines:
        newest, progress = version.newest_build, version.newest_state
        reason = f"Its newest build's state is '{progress}'. GET /builds/{newest} tells more."
        code = "not_built" if progress in ACTIVE_STATES else "build_failed"
        return Route("unavailable", reason, code=code), None
    usable = [build for build in engines if state_of(build).state != "unavailable"]
    ready = [build for build in usable if state_of(build).state == "ready"]
    build = (ready or usable or engines)[0]
    state = state_of(build)
    route = Route(
        state.state, state.reason, build.id, build.backend, build.signature, state.address
    )
    return route, usable[0] if usable else None
