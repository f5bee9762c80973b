"""A pipeline and the models that it uses form a group, which serves only as a whole."""

from collections.abc import Callable
from dataclasses import dataclass

from enginesmith.catalog.records import BuildRecord
from enginesmith.core.fixes import Fix, joined
from enginesmith.supervisor.routing import EngineState


def uses_of(build: BuildRecord) -> dict[str, int]:
    pipeline = build.signature and build.signature.pipeline
    return pipeline.uses if pipeline else {}


@dataclass(frozen=True)
class Groups:
    """Answers questions about any build. One that is no pipeline has no members."""

    # Takes a model's name and a version.
    serving_build: Callable[[str, int], BuildRecord | None]
    state_of: Callable[[BuildRecord], EngineState]

    def members(self, build: BuildRecord) -> list[BuildRecord]:
        """Lists the builds that it calls, itself or through other pipelines, callees first."""
        members: dict[str, BuildRecord] = {}
        for used in self._used(build):
            members |= {member.id: member for member in (*self.members(used), used)}
        return list(members.values())

    def why_unavailable(self, build: BuildRecord) -> Fix | str | None:
        for name, version in uses_of(build).items():
            opening = f"It uses version {version} of '{name}', which"
            if (used := self.serving_build(name, version)) is None:
                return f"{opening} has no engine."
            if (state := self.state_of(used)).state == "unavailable":
                return joined(f"{opening} cannot be served.", state.reason)
        return None

    def are_members_ready(self, build: BuildRecord) -> bool:
        return all(self.state_of(used).state == "ready" for used in self._used(build))

    def has_lost_member(self, build: BuildRecord) -> bool:
        """Tells whether one was evicted or cannot serve. One that has crashed is loading again."""
        states = (self.state_of(used).state for used in self._used(build))
        return any(state in ("unloaded", "unavailable") for state in states)

    def has_failed_member(self, build: BuildRecord) -> bool:
        return any(self.state_of(used).failed for used in self._used(build))

    def _used(self, build: BuildRecord) -> list[BuildRecord]:
        found = (self.serving_build(name, version) for name, version in uses_of(build).items())
        return [used for used in found if used]
