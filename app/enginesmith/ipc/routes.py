"""Where the supervisor tells the API processes to send each model's requests."""

from dataclasses import dataclass, field
from typing import Literal

from enginesmith.core.fixes import Fix
from enginesmith.core.signature import Signature
from enginesmith.core.targets import Backend, Device
from enginesmith.core.trials import Trial

ServingState = Literal["loading", "ready", "unloaded", "unavailable"]


@dataclass(frozen=True)
class Route:
    """Where requests for one version go. With no `build`, none has succeeded."""

    state: ServingState
    reason: Fix | str | None = None
    build: str | None = None
    backend: Backend | None = None
    signature: Signature | None = None
    # The addresses of its replicas that are ready.
    addresses: tuple[str, ...] = ()
    # Why there is no build: "not_built", "build_failed" or "staged".
    code: str | None = None
    device: Device | None = None
    # Whether the version is staged. Only a request that names it may then reach it.
    staged: bool = False
    precision: str | None = None


@dataclass(frozen=True)
class ModelRoutes:
    live_version: int | None
    versions: dict[int, Route]
    # Builds on their way in, and why others could not be loaded.
    loading: list[str] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)
    # The builds that serve no version, each with its own. They have a signature only when ready.
    spares: dict[str, tuple[int, Route]] = field(default_factory=dict)
    canary: Trial | None = None
    shadow: Trial | None = None
    # When its oldest version was uploaded, in seconds since the epoch.
    created: int = 0

    @property
    def live_build(self) -> str | None:
        return self.versions[self.live_version].build if self.live_version else None

    def all_routes(self) -> list[tuple[int, Route]]:
        return [*self.versions.items(), *self.spares.values()]

    def of_build(self, build: str) -> tuple[int, Route] | None:
        return next((pair for pair in self.all_routes() if pair[1].build == build), None)

    def of_trial(self, trial: Trial) -> Route | None:
        """Returns the trial's route, or None if it has no engine or its engine is the live one."""
        route = self.spares[trial.build][1] if trial.build in self.spares else None
        route = route or self.versions.get(trial.version)
        return route if route and route.build not in (None, self.live_build) else None
