"""Builds as clients see them: queue, list, cancel, read the log."""

import uuid
from collections.abc import Collection
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import Connection, Select, func, insert, select, update

from enginesmith.catalog.blobs import record_uses
from enginesmith.catalog.database import Database
from enginesmith.catalog.events import record
from enginesmith.catalog.records import Blob, BuildOrder, BuildRecord
from enginesmith.catalog.tables import as_record, build_logs, builds, versions
from enginesmith.catalog.visibility import is_visible
from enginesmith.core.errors import Conflict, NotFound, Overloaded, unknown_version
from enginesmith.core.findings import Finding, Verification
from enginesmith.core.speed import Speed
from enginesmith.core.targets import Target
from enginesmith.system.traces import TRACEPARENT


class Builds:
    def __init__(self, database: Database, max_queued: int) -> None:
        self._database = database
        self._max_queued = max_queued

    def get(self, build_id: str) -> BuildRecord:
        with self._database.read() as connection:
            return fetch_build(connection, build_id)

    def page(
        self, limit: int, before: int | None, model: str | None, states: Collection[str]
    ) -> list[BuildRecord]:
        """Returns a page of builds, newest first."""
        query = _visible_builds().order_by(builds.c.number.desc()).limit(limit)
        if before is not None:
            query = query.where(builds.c.number < before)
        if model is not None:
            query = query.where(builds.c.model == model)
        if states:
            query = query.where(builds.c.state.in_(states))
        with self._database.read() as connection:
            return [as_record(BuildRecord, row) for row in connection.execute(query)]

    def count_by_state(self) -> dict[str, int]:
        with self._database.read() as connection:
            counts = select(builds.c.state, func.count()).where(is_visible(builds.c.model))
            rows = connection.execute(counts.group_by(builds.c.state))
            return {state: count for state, count in rows.all()}  # noqa: C416

    def require_room(self) -> None:
        with self._database.read() as connection:
            self._require_room(connection)

    def add(
        self, model: str, version: int, order: BuildOrder, sample: Blob | None = None
    ) -> BuildRecord:
        """Queues a rebuild, and gives its version the new `sample`, which must be held."""
        with self._database.change() as connection:
            build = self.add_within(connection, model, version, order)
            if sample:
                replace_sample(connection, model, version, sample)
            record(connection, "build_queued", model, version, build=build.id, staged=build.staged)
            return build

    def repeat_once(self, build_id: str, wanted: Target | None, cause: str) -> BuildRecord | None:
        """Queues a build again for another target.

        Returns None if some host has already queued its version for this target and cause.
        """
        with self._database.change() as connection:
            first = fetch_build(connection, build_id)
            key = f"{first.model}/{first.version}/{wanted}/{cause}{'/staged' * first.staged}"
            if connection.scalar(select(builds.c.id).where(builds.c.rebuild_key == key)):
                return None
            order = BuildOrder(first.options, wanted, staged=first.staged)
            build = self.add_within(connection, first.model, first.version, order, key)
            record(
                connection, "build_queued", build.model, build.version, build=build.id, cause=cause
            )
            return build

    def add_within(
        self,
        connection: Connection,
        model: str,
        version: int,
        order: BuildOrder,
        rebuild_key: str | None = None,
    ) -> BuildRecord:
        self._require_room(connection)
        upload = connection.scalar(
            select(versions.c.upload).filter_by(model=model, version=version)
        )
        if upload is None:
            raise unknown_version(model, version)
        if order.refit:
            fetch_build(connection, order.refit.build)  # Its files last only as long as it does.
            record_uses(connection, model, version, order.refit.blobs())
        build = insert(builds).values(
            id=uuid.uuid4().hex,
            model=model,
            version=version,
            state="queued",
            backend="python" if upload.is_pipeline else order.options.backend,
            options=order.options,
            wanted=str(order.wanted) if order.wanted else None,
            refit=order.refit,
            findings=order.warnings,
            rebuild_key=rebuild_key,
            staged=order.staged,
            traceparent=TRACEPARENT.get(),
            created_at=datetime.now(UTC),
        )
        return as_record(BuildRecord, connection.execute(build.returning(builds)).one())

    def cancel(self, build_id: str) -> BuildRecord:
        """Cancels a build. Its worker finds out at its next write, and kills the child."""
        with self._database.change() as connection:
            build = fetch_build(connection, build_id)
            if build.state == "cancelled":
                return build
            if build.ended:
                raise Conflict(f"Build {build_id} has already {build.state}.", "build_ended")
            connection.execute(
                update(builds)
                .filter_by(id=build_id)
                .values(state="cancelled", finished_at=datetime.now(UTC))
            )
            append_log(connection, build_id, "Cancelled.\n")
            record(connection, "build_cancelled", build.model, build.version, build=build_id)
            return fetch_build(connection, build_id)

    def record_verification(self, build_id: str, verification: Verification) -> None:
        """Stores the verification from an engine's first load, where its build could not run it.

        A pipeline's examples can run no sooner, so wrong replies fail its build after all.
        """
        with self._database.change() as connection:
            build = fetch_build(connection, build_id)
            # Two hosts may each have loaded it first.
            if build.state != "succeeded":
                return
            findings = [finding for finding in build.findings if finding.severity != "error"]
            change = update(builds).filter_by(id=build_id).values(verification=verification)
            if verification.passed is False:
                findings.insert(0, failure := _first_load_failure(verification, build.backend))
            if verification.passed is False and build.backend == "python":
                error = storable(f"{failure.message} {failure.fix}")
                change = change.values(state="failed", error=error, artifacts=None, went_live=None)
                append_log(connection, build_id, f"Failed: {error}\n")
            connection.execute(change.values(findings=findings))

    def record_speed(self, build_id: str, loaded: Speed) -> None:
        """Stores the timings from an engine's first load.

        With no warm shapes, its build's timings stand.
        """
        with self._database.write() as connection:
            row = builds.c.id == build_id
            known = connection.scalar(select(builds.c.speed).where(row).with_for_update())
            if known is None or known.memory_bytes is None:
                timings = loaded.timings or (known.timings if known else [])
                speed = Speed(timings, loaded.memory_bytes)
                connection.execute(update(builds).where(row).values(speed=speed))

    def read_log(self, build_id: str, after: int = 0) -> tuple[BuildRecord, list[tuple[int, str]]]:
        """Returns the build, and the numbered pieces of its log, at one moment."""
        pieces = (
            select(build_logs.c.number, build_logs.c.text)
            .where(build_logs.c.build == build_id, build_logs.c.number > after)
            .order_by(build_logs.c.number)
        )
        with self._database.read() as connection:
            build = fetch_build(connection, build_id)
            return build, [(number, text) for number, text in connection.execute(pieces)]

    def _require_room(self, connection: Connection) -> None:
        queued = select(func.count()).select_from(builds).filter_by(state="queued")
        if connection.execute(queued).scalar_one() >= self._max_queued:
            raise Overloaded(
                f"{self._max_queued} builds are already queued. Wait, or cancel some of them."
            )


def fetch_build(connection: Connection, build_id: str) -> BuildRecord:
    query = _visible_builds().filter_by(id=build_id)
    row = connection.execute(query).first() if build_id.isalnum() else None
    if row is None:
        message = f"There is no build '{build_id[:64]}'. GET /builds lists them."
        raise NotFound(message, "unknown_build")
    return as_record(BuildRecord, row)


def replace_sample(connection: Connection, model: str, version: int, sample: Blob) -> None:
    row = (versions.c.model == model) & (versions.c.version == version)
    upload = connection.execute(select(versions.c.upload).where(row)).scalar_one()
    connection.execute(update(versions).where(row).values(upload=replace(upload, sample=sample)))
    record_uses(connection, model, version, [sample])
    record(connection, "version_changed", model, version, sample=sample.sha256)


def _visible_builds() -> Select[Any]:
    return select(builds).where(is_visible(builds.c.model))


def append_log(connection: Connection, build_id: str, text: str) -> None:
    connection.execute(insert(build_logs).values(build=build_id, text=storable(text)))


def storable(text: str) -> str:
    """Replaces NUL, which Postgres refuses, as node names come from uploads."""
    return text.replace("\0", "\ufffd")


def _first_load_failure(verification: Verification, backend: str | None) -> Finding:
    if backend == "python":
        fix = "Mend the pipeline or its examples. If numbers are only a little off, set tolerance."
        return Finding("error", "example_differs", str(verification.reason), fix)
    message = f"The engine failed at its first load, and never serves. {verification.reason}"
    if verification.examples:  # They only run on an engine that matches its graph.
        fix = "Check the tokenizer or the option image, and that the examples come from this model."
        return Finding("error", "example_differs", message, fix)
    fix = "Build it again on a host with a GPU. That build's findings say what to change."
    return Finding("error", "verification_failed", message, fix)
