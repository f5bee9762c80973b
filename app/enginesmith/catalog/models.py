"""Models and their versions."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import NamedTuple

from sqlalchemy import Connection, delete, exists, insert, select, update

from enginesmith.catalog.blobs import record_uses
from enginesmith.catalog.builds import Builds, replace_sample
from enginesmith.catalog.database import Database
from enginesmith.catalog.events import record
from enginesmith.catalog.history import note_live
from enginesmith.catalog.idempotency import FirstUpload, UploadKey, find_first, find_newest
from enginesmith.catalog.records import Blob, BuildOrder, BuildRecord, Model, Upload, Version
from enginesmith.catalog.succession import live_build, next_pin
from enginesmith.catalog.tables import as_record, builds, models, traffic, versions
from enginesmith.catalog.uses import require_unused, require_usable
from enginesmith.catalog.visibility import is_visible
from enginesmith.core.errors import Conflict, InvalidInput, unknown_model, unknown_version
from enginesmith.core.keys import CALLER
from enginesmith.core.names import NAME
from enginesmith.options.version import VersionOptions

_HAS_VERSIONS = exists().where(versions.c.model == models.c.name)


_AS_USUAL = VersionOptions()


class Added(NamedTuple):
    build: BuildRecord
    # False if `if_changed` found the newest version to be the same.
    changed: bool = True


class Models:
    def __init__(self, database: Database, queue: Builds) -> None:
        self._database = database
        self._builds = queue

    def get(self, name: str) -> Model:
        with self._database.read() as connection:
            return fetch_model(connection, name)

    def page(self, limit: int, after: str = "") -> list[Model]:
        """Returns a page of models, by name."""
        names = select(models.c.name).where(
            _HAS_VERSIONS, is_visible(models.c.name), models.c.name > after
        )
        with self._database.read() as connection:
            found = connection.scalars(names.order_by(models.c.name).limit(limit)).all()
            return _fetch_models(connection, found)

    def first_upload(self, key: UploadKey) -> FirstUpload | None:
        with self._database.read() as connection:
            return find_first(connection, key)

    def add_version(
        self,
        name: str,
        upload: Upload,
        order: BuildOrder,
        key: UploadKey | None = None,
        asked: VersionOptions = _AS_USUAL,
        stated_backend: str = "auto",
        has_vague_name: bool = False,
    ) -> Added:
        """Adds a version and queues its build. Call while the upload's blobs are held."""
        with self._database.change() as connection:
            if key and (first := find_first(connection, key)):
                first.require_same(name, upload, order, key, asked)
                return Added(first.build)
            if has_vague_name:
                _require_same_model(connection, name, upload)
            newest = find_newest(connection, name) if asked.if_changed else None
            is_sound = newest and newest.build.state not in ("failed", "cancelled")
            if newest and is_sound and not newest.differences(name, upload, order, stated_backend):
                return Added(newest.build, changed=False)
            require_usable(connection, name, upload.uses or {})
            version = self._next_version(connection, name, asked.version)
            connection.execute(
                insert(versions).values(
                    model=name,
                    version=version,
                    upload=upload,
                    idempotency_key=key and key.digest,
                    stated_backend=stated_backend,
                    stated_stage=order.staged,
                    staged=order.staged,
                    tags=asked.tags,
                    created_at=datetime.now(UTC),
                )
            )
            # First, as a refit's sample is not held, and goes if its origin is deleted.
            build = self._builds.add_within(connection, name, version, replace(order, staged=False))
            record_uses(connection, name, version, upload.blobs())
            details = {"sha256": upload.model.sha256, "staged": order.staged, "tags": asked.tags}
            action = "refitted" if order.refit else "uploaded"
            record(connection, action, name, version, build=build.id, **details)
            return Added(build)

    def _next_version(self, connection: Connection, name: str, asked: int | None) -> int:
        last = connection.scalar(select(models.c.last_version).filter_by(name=name)) or 0
        if (version := asked or last + 1) <= last:
            message = f"'{name}' has had version {last}, and numbers only go up. Ask for a higher."
            raise Conflict(message, "version_taken")
        row = self._database.upsert(models).values(name=name, last_version=version)
        connection.execute(
            row.on_conflict_do_update(index_elements=["name"], set_={"last_version": version})
        )
        return int(version)

    def set_sample(self, name: str, version: int, sample: Blob) -> None:
        """Replaces a version's sample. Call while it is held."""
        with self._database.change() as connection:
            find_version(fetch_model(connection, name), version)
            replace_sample(connection, name, version, sample)

    def delete(
        self, name: str, version: int | None = None, unloadable: Collection[int] = ()
    ) -> None:
        """Deletes a model or a version, with its builds. A running one stops at its next write.

        A pin on it moves to an older version, passing over those that are `unloadable`.
        """
        with self._database.change() as connection:
            model = fetch_model(connection, name)
            doomed = delete(versions).filter_by(model=name)
            if version is not None:
                find_version(model, version)
                doomed = doomed.filter_by(version=version)
            require_unused(connection, name, version)
            connection.execute(doomed)
            record(connection, "deleted", name, version)
            row = update(models).filter_by(name=name)
            if version is None or len(model.versions) == 1:
                cleared = dict.fromkeys(("pinned_version", "canary", "shadow", "failed_canary"))
                connection.execute(
                    row.values(**cleared, keep_loaded=False, replicas=1, isolated=False)
                )
                connection.execute(delete(traffic).filter_by(model=name))
                return
            live = live_build(model)
            if version == (model.pinned_version or (live and live.version)):
                connection.execute(row.values(pinned_version=next_pin(model, version, unloadable)))
            note_live(connection, fetch_model(connection, name))
            for column, trial in (("canary", model.canary), ("shadow", model.shadow)):
                if trial and trial.version == version:
                    connection.execute(row.values({column: None}))


def _require_same_model(connection: Connection, name: str, upload: Upload) -> None:
    """Refuses if the name has a version that may serve, and none was made from these files."""
    for model in _fetch_models(connection, [name]):
        files = [(version.upload.model, version.upload.data) for version in model.versions]
        may_serve = any(build.state not in ("failed", "cancelled") for build in model.builds)
        if may_serve and (upload.model, upload.data) not in files:
            raise Conflict(
                f"This file would be named '{name}', which does not tell it from other files, and "
                f"another has that name. Give it a name of its own, or the name '{name}' if it is "
                "that model's next version.",
                "name_needed",
            )


def find_version(model: Model, number: int) -> Version:
    for version in model.versions:
        if version.version == number:
            return version
    raise unknown_version(model.name, number)


def find_build(model: Model, build_id: str) -> BuildRecord:
    for build in model.builds:
        if build.id == build_id:
            return build
    raise InvalidInput(f"'{build_id[:64]}' is not a build of '{model.name}'.", "unknown_build")


def fetch_model(connection: Connection, name: str) -> Model:
    found = (
        _fetch_models(connection, [name])
        if NAME.fullmatch(name) and CALLER.get().sees(name)
        else []
    )
    if not found:
        raise unknown_model(name)
    return found[0]


def _fetch_models(connection: Connection, names: Sequence[str]) -> list[Model]:
    versions_of, builds_of = defaultdict(list), defaultdict(list)
    for row in connection.execute(
        select(versions).where(versions.c.model.in_(names)).order_by(versions.c.version)
    ):
        versions_of[row.model].append(as_record(Version, row))
    for row in connection.execute(
        select(builds).where(builds.c.model.in_(names)).order_by(builds.c.number.desc())
    ):
        builds_of[row.model].append(as_record(BuildRecord, row))
    rows = connection.execute(
        select(models).where(models.c.name.in_(names)).order_by(models.c.name)
    )
    return [
        Model(
            row.name,
            row.pinned_version,
            row.keep_loaded,
            versions_of[row.name],
            builds_of[row.name],
            row.replicas,
            row.isolated,
            row.canary,
            row.shadow,
            row.failed_canary,
        )
        for row in rows
        if row.name in versions_of
    ]
