"""What takes a model's requests: pins, promotions, rollbacks, canaries and shadows."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import Connection, select, update

from enginesmith.catalog.database import Database
from enginesmith.catalog.events import Event, record
from enginesmith.catalog.history import is_older, note_choice, note_live, note_return
from enginesmith.catalog.models import fetch_model, find_build, find_version
from enginesmith.catalog.records import BuildRecord, Model
from enginesmith.catalog.succession import live_build, original_of, serving_build
from enginesmith.catalog.tables import as_record, builds, events, models, versions
from enginesmith.core.errors import Conflict, InvalidInput
from enginesmith.core.fixes import advise, joined
from enginesmith.core.trials import FailedCanary, Trial

_TRIALS = ("canary", "shadow")


class Releases:
    def __init__(self, database: Database) -> None:
        self._database = database

    def update(self, name: str, changes: Mapping[str, Any]) -> None:
        """Sets any of pinned_version, keep_loaded, replicas, isolated, canary and shadow."""
        with self._database.change() as connection:
            before = fetch_model(connection, name)
            if (pinned := changes.get("pinned_version")) is not None:
                require_engine(before, pinned, "go live")
                _set_version(connection, name, pinned, staged=False)
            _set_model(connection, name, **{k: v for k, v in changes.items() if k not in _TRIALS})
            if pinned:
                _note_pin(connection, before, serving_build(before, pinned))
            elif "pinned_version" in changes:
                _undo_rollback_of_build(connection, name)
            model = fetch_model(connection, name)
            for role in _TRIALS:
                if role in changes:
                    _set_trial(connection, model, role, changes[role])
            _follow_live(connection, name)
            if stated := {k.replace("pinned_", "live_"): v for k, v in changes.items()}:
                record(connection, "model_changed", name, **stated)

    def pin_build(self, name: str, version: int, build_id: str | None) -> None:
        with self._database.change() as connection:
            before = fetch_model(connection, name)
            find_version(before, version)
            _pin_build(connection, name, version, build_id)
            if build_id is not None:
                _unstage(connection, before, build := find_engine(before, version, build_id))
                _note_pin(connection, before, build)
            record(connection, "version_changed", name, version, active_build=build_id)
            _follow_live(connection, name)

    def promote(self, name: str, version: int, build_id: str) -> None:
        """Makes a build live. It pins only where it must, so that later uploads act as before."""
        with self._database.change() as connection:
            model = fetch_model(connection, name)
            build = find_engine(model, version, build_id)
            if not _admit(connection, model, build) or find_version(model, version).active_build:
                _pin_build(connection, name, version, build_id)
            live = live_build(fetch_model(connection, name))
            if live is None or live.version != version:
                _set_model(connection, name, pinned_version=version)
            if model.canary and model.canary.version == version:
                _set_model(connection, name, canary=None)
            record(connection, "promoted", name, version, build=build_id)
            _follow_live(connection, name)

    def roll_back(
        self, name: str, build_id: str | None, key: str | None = None, seen: Model | None = None
    ) -> None:
        """Pins a build, and ends the canary and the shadow. With no build, it only ends those.

        `key` is the digest of an Idempotency-Key. `seen` is the model as it was when the build was
        chosen from its history, so that rollbacks at the same time take one step together.
        """
        with self._database.change() as connection:
            model = fetch_model(connection, name)
            if key and _find_rollback(connection, model, key):
                return
            build = find_build(model, build_id) if build_id else None
            if seen:
                _require_same_live(model, seen, build)
            ended = [role for role in _TRIALS if getattr(model, role)]
            if not (build or ended):
                raise Conflict(
                    f"'{name}' has no earlier version or build that was live, that no rollback has "
                    "left, and that this server can run. Name the version to return to.",
                    "no_earlier_version",
                )
            if build:
                note_return(connection, model, build)
                if not _admit(connection, model, build):
                    _pin_build(connection, name, build.version, build.id, by_rollback=True)
                _set_model(connection, name, pinned_version=build.version)
            _set_model(connection, name, canary=None, shadow=None)
            left = live_build(model) if build else None
            details = {"build": build_id, "from_build": left and left.id, "ended": ended}
            version = build.version if build else None
            record(connection, "rolled_back", name, version, **details, idempotency_key=key)
            _follow_live(connection, name)

    def find_rollback(self, model: Model, key: str) -> Event | None:
        with self._database.read() as connection:
            return _find_rollback(connection, model, key)

    def end_failed_canary(self, name: str, canary: Trial, reason: str) -> None:
        """Ends a canary, unless another host or someone's change has come first."""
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
    """Returns the build that awaits promotion: the canary, or else the newest if it is staged."""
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
                joined(
                    f"Version {trial.version} is live already, and a {role} needs another.",
                    advise("Upload a version or queue a build with {}.", stage=True),
                ),
                "already_live",
            )
        # The same again goes on, with what it has shown so far.
        earlier = getattr(model, role)
        if earlier and earlier == replace(trial, started_at=earlier.started_at):
            return
        if role == "canary":
            _set_model(connection, model.name, failed_canary=None)
    _set_model(connection, model.name, **{role: trial})


def _admit(connection: Connection, model: Model, build: BuildRecord) -> bool:
    """Lets a build go live, and returns whether its version now serves it with no new pin."""
    if build.verification and build.verification.passed is False:
        message = f"Build {build.id} failed verification. {build.verification.reason}"
        raise Conflict(message, "verification_failed")
    _unstage(connection, model, build)
    _set_version(connection, model.name, build.version, staged=False)
    note_choice(connection, model, build)
    serving = serving_build(fetch_model(connection, model.name), build.version)
    return serving is not None and _are_twins(serving, build)


def _note_pin(connection: Connection, before: Model, pinned: BuildRecord | None) -> None:
    """Counts a pin that makes an older build live as a rollback."""
    was, now = live_build(before), live_build(fetch_model(connection, before.name))
    if was and now and is_older(now, was):
        note_return(connection, before, now)
    if pinned:
        note_choice(connection, before, pinned)


def _undo_rollback_of_build(connection: Connection, name: str) -> None:
    model = fetch_model(connection, name)
    if (live := live_build(model)) and find_version(model, live.version).pinned_by_rollback:
        _pin_build(connection, name, live.version, None)


def _require_same_live(model: Model, seen: Model, target: BuildRecord | None) -> None:
    def release(build: BuildRecord | None) -> str | None:
        return original_of(model, build).id if build else None

    if release(live_build(model)) not in (release(live_build(seen)), release(target)):
        raise Conflict(
            f"Another change has just made something else live for '{model.name}', so this "
            "rollback changed nothing. See what is live, and roll back again if need be.",
            "live_changed",
        )


def _find_rollback(connection: Connection, model: Model, key: str) -> Event | None:
    """Finds the rollback with that key, but not one of a deleted model of the same name."""
    query = select(events).filter_by(model=model.name, action="rolled_back")
    rows = connection.execute(query.where(events.c.time >= model.versions[0].created_at)).all()
    return next((as_record(Event, r) for r in rows if r.details["idempotency_key"] == key), None)


def _follow_live(connection: Connection, name: str) -> None:
    """Adds the live build to the history, and ends any trial of that build."""
    model = fetch_model(connection, name)
    note_live(connection, model)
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
    """Tells whether they are the same build, or alike but for the kind of GPU."""
    is_alike = (one.version, one.options) == (other.version, other.options)
    return one.id == other.id or (is_alike and one.wanted != other.wanted)


def _pin_build(
    connection: Connection, name: str, version: int, build_id: str | None, by_rollback: bool = False
) -> None:
    _set_version(connection, name, version, active_build=build_id, pinned_by_rollback=by_rollback)


def _set_model(connection: Connection, name: str, **values: object) -> None:
    if values:
        connection.execute(update(models).filter_by(name=name).values(**values))


def _set_version(connection: Connection, name: str, version: int, **values: object) -> None:
    connection.execute(update(versions).filter_by(model=name, version=version).values(**values))
