"""What serves: from the catalog and the state of this host's engines. Pure functions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from enginesmith.catalog.inventory import ModelStock, VersionStock
from enginesmith.catalog.records import ACTIVE_STATES, BuildRecord
from enginesmith.core.targets import Device
from enginesmith.ipc.routes import ModelRoutes, Route, ServingState


@dataclass(frozen=True)
class EngineState:
    state: ServingState
    reason: str | None = None
    # Of its replicas that are ready.
    addresses: tuple[str, ...] = ()
    # This host has its runtime, but its last load failed.
    failed: bool = False
    # Where its runner is, when ready.
    device: Device | None = None


def route_model(
    model: ModelStock, state_of: Callable[[BuildRecord], EngineState], previous_live: int | None
) -> tuple[ModelRoutes, list[BuildRecord]]:
    """The routes, and the builds that should be loaded to replace ones that still serve.

    A build whose last load failed is tried again behind the others, and displaces none of them.
    """
    states = {b.id: state_of(b) for version in model.versions.values() for b in version.engines}
    routes, best, successors = {}, {}, []
    for number, version in model.versions.items():
        routes[number] = route = _route_version(version, states)
        usable = [build for build in version.candidates if states[build.id].state != "unavailable"]
        if usable:
            best[number] = usable[0]
            if route.state == "ready" and route.build != usable[0].id:
                successors.append(usable[0])

    # A pin holds at once: whoever rolls back wants no more answers from the other version.
    live = model.pinned_version or max(best, default=None)
    if live and not model.pinned_version and routes[live].state != "ready":
        sound = [number for number in best if not states[routes[number].build or ""].failed]
        if previous_live in sound and routes[previous_live].state == "ready":
            successors.append(best[live])
            live = previous_live
        else:
            live = max(sound, default=live)

    loading = [build for build, state in states.items() if state.state == "loading"]
    failures = {build: state.reason or "" for build, state in states.items() if state.failed}
    return ModelRoutes(live, routes, loading, failures), successors


def _route_version(version: VersionStock, states: Mapping[str, EngineState]) -> Route:
    if not version.candidates:
        if version.newest_state in ACTIVE_STATES:
            code, news = "not_built", "has not ended yet"
        else:
            code = "build_failed"
            news = "failed" if version.newest_state == "failed" else "was cancelled"
        reason = f"Its newest build {news}. GET /builds/{version.newest_build} tells more."
        return Route("unavailable", reason, code=code)

    def drawbacks(build: BuildRecord) -> tuple[bool, ...]:
        state = states[build.id]
        is_foreign = state.state == "unavailable" and not state.failed
        return state.state != "ready", is_foreign, state.state == "unavailable", state.failed

    build = min(version.candidates, key=drawbacks)  # Of equals, the newest.
    state = states[build.id]
    device = state.device or (build.target.device_kind if build.target else None)
    return Route(
        state.state,
        state.reason,
        build.id,
        build.backend,
        build.signature,
        state.addresses,
        device=device,
    )
