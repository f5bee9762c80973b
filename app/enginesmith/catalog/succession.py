"""Which build is live by the catalog alone, and which follows it after a delete or a rollback."""

import math
from collections.abc import Collection

from enginesmith.catalog.records import BuildRecord, Model


def live_build(model: Model) -> BuildRecord | None:
    """Returns the build that answers on a host that can run every engine."""
    version = model.pinned_version or max(_sound_versions(model), default=None)
    return serving_build(model, version) if version else None


def serving_build(model: Model, version: int) -> BuildRecord | None:
    return next((build for build in _sound_builds(model) if build.version == version), None)


def original_of(model: Model, build: BuildRecord) -> BuildRecord:
    """Returns the build that someone asked for, where `build` is a host's repeat of it."""
    asked_for = (one for one in model.builds if one.rebuild_key is None)
    return next(filter(build.repeats, asked_for), build) if build.rebuild_key else build


def live_before(model: Model, live: BuildRecord | None) -> list[BuildRecord]:
    """Returns the builds that were live before `live` and that no rollback left, latest first."""
    now = (original_of(model, live).went_live if live else None) or math.inf
    earlier = [b for b in model.builds if 0 < (b.went_live or 0) < now and not b.rolled_back]
    return sorted(earlier, key=lambda build: -(build.went_live or 0))


def successor(model: Model, live: int, unloadable: Collection[int]) -> int | None:
    """Returns the version that answers once `live` is deleted, on a host with `unloadable`."""
    others = _sound_versions(model) - {live}
    return next_pin(model, live, unloadable) or max(others.difference(unloadable), default=None)


def next_pin(model: Model, live: int, unloadable: Collection[int]) -> int | None:
    """Returns the version to pin once `live` is deleted, so that this undoes no rollback."""
    older = {number for number in _sound_versions(model) if number < live}
    # A host that cannot serve the live version either is no judge of the hosts that can.
    usable = older.difference(unloadable) or (older if live in unloadable else set())
    nearest = max(usable, default=None)
    best = max((number for number in usable if not _was_left(model, number)), default=nearest)
    return best if model.pinned_version or best != nearest else None


def has_failed_verification(build: BuildRecord) -> bool:
    return build.verification is not None and build.verification.passed is False


def _was_left(model: Model, version: int) -> bool:
    build = serving_build(model, version)
    return build is not None and original_of(model, build).rolled_back


def _sound_versions(model: Model) -> set[int]:
    staged = {version.version for version in model.versions if version.staged}
    return {build.version for build in _sound_builds(model)} - staged


def _sound_builds(model: Model) -> list[BuildRecord]:
    """Returns the builds that may serve their version, newest first."""
    active = {version.version: version.active_build for version in model.versions}
    return [
        build
        for build in model.builds
        if build.state == "succeeded" and active[build.version] in (None, build.id)
        if not (build.staged or has_failed_verification(build))
    ]
