"""Where the supervisor tells the API processes to send each model's requests."""

from dataclasses import dataclass, field
from typing import Literal

from enginesmith.core.signature import Signature
from enginesmith.core.targets import Backend, Device

ServingState = Literal["loading", "ready", "unloaded", "unavailable"]


@dataclass(frozen=True)
class Route:
    """Where requests for one version go. With no `build`, none has succeeded."""

    state: ServingState
    reason: str | None = None
    build: str | None = None
    backend: Backend | None = None
    signature: Signature | None = None
    # Of its replicas that are ready.
    addresses: tuple[str, ...] = ()
    # Why there is no build: "not_built" or "build_failed".
    code: str | None = None
    device: Device | None = None


@dataclass(frozen=True)
class ModelRoutes:
    live_version: int | None
    versions: dict[int, Route]
    # Builds on their way in, and why others could not be loaded.
    loading: list[str] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)

    @property
    def live_build(self) -> str | None:
        return self.versions[self.live_version].build if self.live_version else None
