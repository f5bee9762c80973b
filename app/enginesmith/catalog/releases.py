"""What takes a model's requests: pins, promotions, canaries and shadows."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import Connection, update

from enginesmith.catalog.database import Database
from enginesmith.catalog.events import record
from enginesmith.catalog.models import fetch_model, find_version
from enginesmith.catalog.records import BuildRecord, Model
from enginesmith.catalog.succession import live_build, serving_build
from enginesmith.catalog.tables import builds, models, versions
from enginesmith.core.errors import Conflict, InvalidInput
from enginesmith.core.trials import FailedCanary, Trial

_TRIALS = ("canary", "shadow")


class Releases:
    def __init__(self, database: Database) -> None:
        self._database = database

    def update(self, name: str, changes: Mapping[str, Any]) -> None:
        """`changes` may hold pinned_version, keep_loaded, replicas, isolated and the trials."""
        with self._database.change() as connection:
            model = fetch_model(connection, name)
            if (pinned := changes.get("pinned_version")) is not None:
                require_engine(model, pinned, "go live")
                _set_version(connection, name, pinned, staged=False)
            _set_model(connection, name, **{k: v for k, v in changes.items() if k not in _TRIALS})
            model = fetch_model(connection, name)
            for role in _TRIALS:
                if role in changes:
                    _set_trial(connection, model, role, changes[role])
            _end_trials_of_live(connection, name)
            if stated := {k.replace("pinned_", "live_"): v for k, v in changes.items()}:
                record(connection, "model_changed", name, **stated)

    def pin_build(self, name: str, version: int, build_id: str | None) -> None:
        with self._database.change() as connection:
            model = fetch_model(connection, name)
            find_version(model, version)
            if build_id is not None:
                _unstage(connection, model, find_engine(model, version, build_id))
            _set_version(connection, name, version, active_build=build_id)
            record(connection, "version_changed", name, version, active_build=build_id)
            _end_trials_of_live(connection, name)

    def promote(self, name: str, version: int, build_id: str) -> None:
        """It pins only what would not be live otherwise, so a later upload acts as it did."""
        with self._database.change() as connection:
            model = fetch_model(connection, name)
            build = find_engine(model, version, build_id)
            if build.verification and build.verification.passed is False:
                message = f"Build {build_id} failed verification. {build.verification.reason}"
                raise Conflict(message, "verification_failed")
            _unstage(connection, model, build)
            _set_version(connection, name, version, staged=False)
            model = fetch_model(connection, name)
            serving = serving_build(model, version)
            is_pinned = find_version(model, version).active_build is not None
            if is_pinned or serving is None or not _are_twins(serving, build):
                _set_version(connection, name, version, active_build=build_id)
            live = live_build(fetch_model(connection, name))
            if live is None or live.version != version:
                _set_model(connection, name, pinned_version=version)
            if model.canary and model.canary.version == version:
                _set_model(connection, name, canary=None)
            record(connection, "promoted", name, version, build=build_id)
            _end_trials_of_live(connection, name)

    def end_failed_canary(self, name: str, canary: Trial, reason: str) -> None:
        """Unless another host, or someone's change, has come first."""
        with self._database.change() as connection:
            if fetch_model(connection, name).canary == canary:
                ending = FailedCanary(canary.version, canary.build, reason, datetime.now(UTC))
                _set_model(connection, name, canary=None, failed_canary=ending)
                record(connection, "canary_failed", name, canary.version, reason=reason)


def find_engine(model: Model, version: int, build_id: str) -> BuildRecord:
    find_version(model, version)
    build = next((b for b in model.builds if (b.id, b.version) == (build_id, version)), None)
    if build is None:
        message = f"'{build_id[:64]}' is not a build of version {version} of '{model.name}'."
        raise InvalidInput(message, "unknown_build")
    if build.state != "succeeded":
        message = f"Build {build_id} is {build.state}. Name one that has succeeded."
        raise Conflict(message, "not_built")
    return build


def staged_build(model: Model, version: int) -> BuildRecord | None:
    """The one that awaits promotion: the canary, or else the newest if that is staged."""
    if (canary := model.canary) and canary.version == version and canary.build:
        return find_engine(model, version, canary.build)
    serving = serving_build(model, version)
    for build in (build for build in model.builds if build.version == version):
        if build is serving:
            break
        if build.staged and (build.state == "succeeded" or not build.ended):
            return find_engine(model, version, build.id)
    return None


def require_engine(model: Model, version: int, purpose: str) -> None:
    find_version(model, version)
    engines = [b for b in model.builds if b.version == version and b.state == "succeeded"]
    if not engines:
        message = f"Version {version} has no succeeded build, so it cannot {purpose}."
        raise Conflict(message, "not_built")
    if all(build.staged for build in engines):
        message = f"Version {version} has only a staged build, {engines[0].id}."
        raise Conflict(f"{message} Name that build, or promote it.", "staged")


def _set_trial(connection: Connection, model: Model, role: str, trial: Trial | None) -> None:
    if trial:
        if trial.build:
            find_engine(model, trial.version, trial.build)
        else:
            require_engine(model, trial.version, f"be a {role}")
        if (live := live_build(model)) is None:
            message = f"'{model.name}' has no live version for a {role} to run beside."
            raise Conflict(f"{message} Promote one first.", "staged")
        if _is_live(trial, live):
            raise Conflict(
                f"Version {trial.version} is live already. A {role} needs another version or "
                "build: upload one with stage=true.",
                "already_live",
            )
        # The same again goes on, with what it has shown so far.
        earlier = getattr(model, role)
        if earlier and earlier == replace(trial, started_at=earlier.started_at):
            return
        if role == "canary":
            _set_model(connection, model.name, failed_canary=None)
    _set_model(connection, model.name, **{role: trial})


def _end_trials_of_live(connection: Connection, name: str) -> None:
    model = fetch_model(connection, name)
    if live := live_build(model):
        ended = [r for r in _TRIALS if (trial := getattr(model, r)) and _is_live(trial, live)]
        _set_model(connection, name, **dict.fromkeys(ended))


def _is_live(trial: Trial, live: BuildRecord) -> bool:
    return trial.version == live.version and trial.build in (None, live.id)


def _unstage(connection: Connection, model: Model, build: BuildRecord) -> None:
    if build.staged:
        twins = [one.id for one in model.builds if _are_twins(one, build)]
        connection.execute(update(builds).where(builds.c.id.in_(twins)).values(staged=False))


def _are_twins(one: BuildRecord, other: BuildRecord) -> bool:
    """The same build, or its like for another kind of GPU."""
    is_alike = (one.version, one.options) == (other.version, other.options)
    return one.id == other.id or (is_alike and one.wanted != other.wanted)


def _set_model(connection: Connection, name: str, **values: object) -> None:
    if values:
        connection.execute(update(models).filter_by(name=name).values(**values))


def _set_version(connection: Connection, name: str, version: int, **values: object) -> None:
    connection.execute(update(versions).filter_by(model=name, version=version).values(**values))
