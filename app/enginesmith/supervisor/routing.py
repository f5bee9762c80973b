"""Works out which build serves each version, from the catalog and this host's engines."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from enginesmith.catalog.inventory import ModelStock, VersionStock
from enginesmith.catalog.records import ACTIVE_STATES, BuildRecord
from enginesmith.core.fixes import Fix
from enginesmith.core.targets import Device
from enginesmith.ipc.routes import ModelRoutes, Route, ServingState


@dataclass(frozen=True)
class EngineState:
    state: ServingState
    reason: Fix | str | None = None
    # The addresses of its replicas that are ready.
    addresses: tuple[str, ...] = ()
    # This host has its runtime, but its last load failed.
    failed: bool = False
    # Where its runner is, when ready.
    device: Device | None = None


def route_model(
    model: ModelStock, state_of: Callable[[BuildRecord], EngineState], previous_live: int | None
) -> tuple[ModelRoutes, list[BuildRecord]]:
    """Returns the routes, and the builds that should be loaded to replace ones that still serve.

    A build whose last load failed is tried again behind the others, and displaces none of them.
    """
    states = {b.id: state_of(b) for version in model.versions.values() for b in version.engines}
    routes, best, successors = {}, {}, []
    for number, version in model.versions.items():
        routes[number] = route = _route_version(version, states)
        usable = [build for build in version.candidates if states[build.id].state != "unavailable"]
        if usable and not version.staged:
            best[number] = usable[0]
        if usable and route.state == "ready" and route.build != usable[0].id:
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
    failures = {build: str(state.reason or "") for build, state in states.items() if state.failed}
    spares = {
        build.id: (number, _route_spare(build, states[build.id]))
        for number, version in model.versions.items()
        for build in version.engines
        if build.id != routes[number].build
    }
    trials = (model.canary, model.shadow)
    return ModelRoutes(live, routes, loading, failures, spares, *trials, model.created), successors


def standing_by(model: ModelStock, routes: ModelRoutes) -> set[str]:
    """Lists the builds that stay loaded though idle: those on trial, and the newest if staged."""
    on_trial = (routes.of_trial(trial) for trial in (routes.canary, routes.shadow) if trial)
    builds = {route.build for route in on_trial if route and route.build}
    engines = (build for version in model.versions.values() for build in version.engines)
    newest = max(engines, key=lambda build: build.number, default=None)
    return builds | {newest.id} if newest and is_staged(model, newest) else builds


def is_staged(model: ModelStock, build: BuildRecord) -> bool:
    return build.staged or model.versions[build.version].staged


def _route_version(version: VersionStock, states: Mapping[str, EngineState]) -> Route:
    if version.engines and not version.candidates:
        reason = f"Its build {version.engines[0].id} is staged. Promote it, or name it as 'build'."
        return Route("unavailable", reason, code="staged", staged=version.staged)
    if not version.candidates:
        if version.newest_state in ACTIVE_STATES:
            code, news = "not_built", "has not ended yet"
        else:
            code = "build_failed"
            news = "failed" if version.newest_state == "failed" else "was cancelled"
        reason = f"Its newest build {news}. GET /builds/{version.newest_build} tells more."
        return Route("unavailable", reason, code=code, staged=version.staged)

    build = serving_build(version, lambda build: states[build.id])
    assert build is not None
    return replace(_route_build(build, states[build.id]), staged=version.staged)


def serving_build(
    version: VersionStock, state_of: Callable[[BuildRecord], EngineState]
) -> BuildRecord | None:
    """Finds the build that a request for the version goes to, if it has any."""

    def drawbacks(build: BuildRecord) -> tuple[bool, ...]:
        state = state_of(build)
        is_foreign = state.state == "unavailable" and not state.failed
        return state.state != "ready", is_foreign, state.state == "unavailable", state.failed

    return min(version.candidates, key=drawbacks, default=None)  # Of equals, the newest.


def _route_spare(build: BuildRecord, state: EngineState) -> Route:
    """Routes a build that serves no version. Only a loaded one keeps its large signature."""
    route = _route_build(build, state)
    return route if route.addresses else replace(route, signature=None)


def _route_build(build: BuildRecord, state: EngineState) -> Route:
    device = state.device or (build.target.device_kind if build.target else None)
    signature = build.signature
    if signature and signature.awaits_proof:
        # It keeps its batch axis, by which Triton's clients shape requests and read answers.
        signature = replace(signature, padding=None)
    return Route(
        state.state,
        state.reason,
        build.id,
        build.backend,
        signature,
        state.addresses,
        device=device,
        precision=build.precision,
    )
