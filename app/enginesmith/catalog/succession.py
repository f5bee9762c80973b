"""Which version is live by the catalog alone, and which follows when that one is deleted."""

from collections.abc import Collection

from enginesmith.catalog.records import BuildRecord, Model


def live_build(model: Model) -> BuildRecord | None:
    """On a host that can run every engine."""
    version = model.pinned_version or max(_sound_versions(model), default=None)
    return serving_build(model, version) if version else None


def serving_build(model: Model, version: int) -> BuildRecord | None:
    return next((build for build in _sound_builds(model) if build.version == version), None)


def successor(model: Model, live: int, unloadable: Collection[int]) -> int | None:
    """`unloadable` are the versions that the host which is asked cannot serve."""
    others = _sound_versions(model) - {live}
    return next_pin(model, unloadable) or max(others.difference(unloadable), default=None)


def next_pin(model: Model, unloadable: Collection[int]) -> int | None:
    """The nearest older version that can serve. The newer ones are what the pin keeps out."""
    pinned = model.pinned_version or 0
    older = {number for number in _sound_versions(model) if number < pinned}
    # A host that cannot serve the pinned version either is no judge of the hosts that can.
    elsewhere = max(older, default=None) if pinned in unloadable else None
    return max(older.difference(unloadable), default=elsewhere)


def _sound_versions(model: Model) -> set[int]:
    staged = {version.version for version in model.versions if version.staged}
    return {build.version for build in _sound_builds(model)} - staged


def _sound_builds(model: Model) -> list[BuildRecord]:
    """Those that may serve their version, newest first."""
    active = {version.version: version.active_build for version in model.versions}
    return [
        build
        for build in model.builds
        if build.state == "succeeded" and active[build.version] in (None, build.id)
        if not (build.staged or (build.verification and build.verification.passed is False))
    ]
