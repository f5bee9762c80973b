"""What a model's description says of its canary, its shadow and its pins."""

from collections.abc import Iterator

from enginesmith.catalog import records
from enginesmith.core.findings import Finding
from enginesmith.ipc.routes import ModelRoutes, Route


def serving_warnings(model: records.Model, routes: ModelRoutes | None) -> list[Finding]:
    """Of what was chosen by hand, and cannot run on this host. Other hosts may well run it."""
    if routes is None:
        return []
    return [
        Finding(
            "warning", "cannot_run_here", f"{subject} cannot run on this host, so {effect}.", fix
        )
        for subject, effect, route in _choices(model, routes)
        if route and (fix := why_unavailable(routes, route))
    ]


def why_unavailable(routes: ModelRoutes, route: Route) -> str | None:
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
