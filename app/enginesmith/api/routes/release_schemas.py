"""What a model's description says of its canary, its shadow, its pins and a rollback."""

from collections.abc import Iterator
from dataclasses import replace

from enginesmith.catalog import records
from enginesmith.catalog.succession import (
    has_failed_verification,
    live_before,
    live_build,
    original_of,
    serving_build,
)
from enginesmith.core.findings import Finding
from enginesmith.core.fixes import Fix
from enginesmith.ipc.routes import ModelRoutes, Route


def serving_warnings(model: records.Model, routes: ModelRoutes | None) -> list[Finding]:
    """Warns of what was chosen by hand and cannot run on this host. Other hosts may run it."""
    if routes is None:
        return []
    return [
        Finding(
            "warning", "cannot_run_here", f"{subject} cannot run on this host, so {effect}.", fix
        )
        for subject, effect, route in _choices(model, routes)
        if route and (fix := why_unavailable(routes, route))
    ]


def misread_warnings(model: records.Model) -> list[Finding]:
    """Warns of each version whose engine an older release built from a wrong reading."""
    return [
        replace(finding, message=f"Version {build.version} is misread. {finding.message}")
        for version in model.versions
        if (build := serving_build(model, version.version))
        for finding in build.findings
        if finding.code == "misread"
    ]


def rollback_choices(model: records.Model, routes: ModelRoutes | None) -> list[records.BuildRecord]:
    """Returns the builds that a rollback on this host may return to, the best first."""
    if routes is None:
        return []
    usable = {route.build for _, route in routes.all_routes() if not why_unavailable(routes, route)}
    # A build that this host cannot run may have a repeat that it can.
    here = {original_of(model, b).id: b for b in reversed(model.builds) if b.id in usable}
    live = live_build(model)
    if serves_now(routes) and not (live and original_of(model, live).id in here):
        live = next((build for build in model.builds if build.id == routes.live_build), live)
    earlier = live_before(model, live)
    if (choices := [here[b.id] for b in earlier if b.id in here]) or serves_now(routes):
        return choices
    # A host that serves no version of the model cannot judge for the others.
    return [b for b in earlier if not (b.id in routes.failures or has_failed_verification(b))]


def serves_now(routes: ModelRoutes) -> bool:
    live = routes.versions.get(routes.live_version or 0)
    return live is not None and live.state != "unavailable"


def why_unavailable(routes: ModelRoutes, route: Route) -> Fix | str | None:
    if route.state == "unavailable":
        return route.reason
    return routes.failures.get(route.build or "")


def _choices(model: records.Model, routes: ModelRoutes) -> Iterator[tuple[str, str, Route | None]]:
    if pinned := model.pinned_version:
        yield f"The pinned version {pinned}", "requests here fail", routes.versions.get(pinned)
    for version in model.versions:
        if version.active_build and version.version != pinned:
            subject = f"The pinned build of version {version.version}"
            yield subject, "that version fails here", routes.versions.get(version.version)
    for role, trial in (("canary", model.canary), ("shadow", model.shadow)):
        if trial:
            subject = f"The {role}, version {trial.version},"
            yield subject, "it gets no requests here", routes.of_trial(trial)
