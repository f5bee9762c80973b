"""The workers' side of the queue: claims under a lease, and writes guarded by the attempt."""

import functools
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import Connection, Select, Update, delete, or_, select, update

from enginesmith.catalog.blobs import record_uses
from enginesmith.catalog.builds import append_log, storable
from enginesmith.catalog.database import Database, DatabaseAway
from enginesmith.catalog.history import note_live
from enginesmith.catalog.models import fetch_model
from enginesmith.catalog.records import BuildRecord, Outcome, Upload, Worker
from enginesmith.catalog.succession import live_build
from enginesmith.catalog.tables import as_record, builds, versions, workers
from enginesmith.core.compatibility import INTERFACE_CHANGED, interface_warning
from enginesmith.core.errors import NotFound
from enginesmith.core.findings import Finding
from enginesmith.core.targets import Target

MAX_LOST_ATTEMPTS = 3

_LOST_TOO_OFTEN = Finding(
    "error",
    "worker_lost",
    f"The worker was lost {MAX_LOST_ATTEMPTS} times while it ran this build.",
    "Look in the worker's own log for why it stops (often the host's memory), then build again.",
)


class ClaimLost(Exception):
    """The build was cancelled or deleted, or another worker has taken it up."""


class Queue:
    def __init__(self, database: Database, lease_seconds: float) -> None:
        self._database = database
        self._lease_seconds = lease_seconds
        # When leases can be judged again after an outage, on the monotonic clock.
        self._judge_from = 0.0

    def announce(self, worker: Worker) -> None:
        now = self._database.now()
        alive = {"alive_until": now + self._lease_seconds}
        row = self._database.upsert(workers).values(
            id=worker.id, host=worker.host, targets=worker.targets, **alive
        )
        with self._database.write() as connection:
            connection.execute(row.on_conflict_do_update(index_elements=["id"], set_=alive))
            connection.execute(delete(workers).where(workers.c.alive_until < now))

    def withdraw(self, worker: Worker) -> None:
        with self._database.write() as connection:
            connection.execute(delete(workers).filter_by(id=worker.id))

    def workers(self) -> list[Worker]:
        alive = select(workers).where(workers.c.alive_until >= self._database.now())
        with self._database.read() as connection:
            return [as_record(Worker, row) for row in connection.execute(alive.order_by("id"))]

    def next_for(self, targets: Sequence[Target]) -> BuildRecord | None:
        """Returns the build that `claim` would take, and leaves it queued."""
        with self._database.read() as connection:
            row = connection.execute(_oldest_build(tuple(targets))).first()
        return as_record(BuildRecord, row) if row else None

    def claim(self, targets: Sequence[Target], only: str | None = None) -> BuildRecord | None:
        """Takes the oldest queued build for these targets or, with `only`, the one of that id."""
        oldest = _oldest(targets).where(builds.c.id == only) if only else _oldest(targets)
        with self._database.read() as connection:  # An idle worker takes no write lock.
            if connection.scalar(oldest) is None:
                return None
        claim = (
            update(builds)
            .where(builds.c.number == oldest.with_for_update(skip_locked=True).scalar_subquery())
            .values(
                state="running",
                attempt=builds.c.attempt + 1,
                lease_until=self._database.now() + self._lease_seconds,
                phase="check",
                fraction=0.0,
                started_at=datetime.now(UTC),
            )
        )
        with self._database.write() as connection:
            row = connection.execute(claim.returning(builds)).first()
        return as_record(BuildRecord, row) if row else None

    def upload_of(self, build: BuildRecord) -> Upload:
        query = select(versions.c.upload).filter_by(model=build.model, version=build.version)
        with self._database.read() as connection:
            upload: Upload | None = connection.scalar(query)
        if upload is None:
            raise ClaimLost
        return upload

    def repeated_by(self, build: BuildRecord) -> BuildRecord | None:
        """Returns the build whose like a host has queued as `build`, if it is such a repeat."""
        if build.rebuild_key is None:
            return None
        query = select(builds).filter_by(model=build.model, version=build.version)
        query = query.filter_by(state="succeeded").order_by(builds.c.number.desc())
        with self._database.read() as connection:
            records = [as_record(BuildRecord, row) for row in connection.execute(query)]
        return next(filter(build.repeats, records), None)

    def find_equal(self, reuse_key: str) -> BuildRecord | None:
        query = select(builds).filter_by(reuse_key=reuse_key, state="succeeded")
        with self._database.read() as connection:
            row = connection.execute(query.order_by(builds.c.number.desc())).first()
        return as_record(BuildRecord, row) if row else None

    def report(self, build: BuildRecord, phase: str, fraction: float, log: str) -> None:
        """Stores a build's progress and log, and renews its lease."""
        lease_until = self._database.now() + self._lease_seconds
        change = _own(build).values(phase=phase, fraction=fraction, lease_until=lease_until)
        with self._database.write() as connection:
            _apply(connection, build, change, log)

    def finish(self, build: BuildRecord, outcome: Outcome, reuse_key: str | None, log: str) -> None:
        """Stores a build's outcome. Call it while the outcome's blobs are held."""
        # An equal build's findings may warn of another host's GPU, or of another live version.
        of_model = [f for f in outcome.findings if f.code not in ("gpu_unused", INTERFACE_CHANGED)]
        change = _own(build).values(
            state="succeeded" if outcome.artifacts else "failed",
            backend=outcome.target.backend if outcome.target else build.backend,
            error=outcome.error and storable(outcome.error),
            target=outcome.target,
            signature=outcome.signature,
            verification=outcome.verification,
            artifacts=outcome.artifacts,
            reproducer=outcome.reproducer,
            speed=outcome.speed,
            precisions=outcome.precisions,
            reuse_key=reuse_key,
            finished_at=datetime.now(UTC),
            **({"phase": "done", "fraction": 1.0} if outcome.artifacts else {}),
        )
        with self._database.change() as connection:
            findings = [*_against_live(connection, build, outcome), *of_model, *build.findings]
            _apply(connection, build, change.values(findings=findings), log)
            record_uses(connection, build.model, build.version, outcome.blobs())
            note_live(connection, fetch_model(connection, build.model))

    def release(self, build: BuildRecord, log: str) -> None:
        """Gives a build back through no fault of its own."""
        with self._database.write() as connection:
            _apply(connection, build, _own(build).values(state="queued", phase="queued"), log)

    def recover_lost(self) -> None:
        """Queues again the builds whose workers stopped renewing their leases."""
        try:
            self._recover_lost()
        except DatabaseAway:
            # No worker could renew meanwhile, so each gets the time to do that first.
            self._judge_from = time.monotonic() + self._lease_seconds
            raise

    def _recover_lost(self) -> None:
        lost = select(builds).where(
            builds.c.state == "running", builds.c.lease_until < self._database.now()
        )
        with self._database.read() as connection:
            if connection.execute(lost).first() is None or time.monotonic() < self._judge_from:
                return
        with self._database.change() as connection:
            for row in connection.execute(lost.with_for_update()).all():
                build = as_record(BuildRecord, row)
                change = _own(build).values(lost_attempts=row.lost_attempts + 1)
                if row.lost_attempts + 1 < MAX_LOST_ATTEMPTS:
                    change = change.values(state="queued", phase="queued", fraction=0.0)
                    log = "The worker was lost. The build is queued again.\n"
                else:
                    log = f"{_LOST_TOO_OFTEN.message} {_LOST_TOO_OFTEN.fix}\n"
                    change = change.values(
                        state="failed",
                        error=log.strip(),
                        findings=[_LOST_TOO_OFTEN, *build.findings],
                        finished_at=datetime.now(UTC),
                    )
                _apply(connection, build, change, log)


def _against_live(connection: Connection, build: BuildRecord, outcome: Outcome) -> list[Finding]:
    """Warns if this build may take the live one's place and has other inputs or outputs."""
    try:
        live = live_build(fetch_model(connection, build.model))
    except NotFound:
        raise ClaimLost from None
    if not (outcome.artifacts and outcome.signature and live and live.signature):
        return []
    warning = interface_warning(live.signature, live.version, outcome.signature, build.version)
    return [warning] if warning and build.version >= live.version else []


def _own(build: BuildRecord) -> Update:
    return update(builds).filter_by(id=build.id, attempt=build.attempt, state="running")


def _apply(connection: Connection, build: BuildRecord, change: Update, log: str) -> None:
    if not connection.execute(change).rowcount:
        raise ClaimLost
    if log:
        append_log(connection, build.id, log)


@functools.cache
def _oldest_build(targets: tuple[Target, ...]) -> Select[Any]:
    """Makes this query once, as that costs an idle worker more than to run it."""
    return select(builds).where(builds.c.number == _oldest(targets).scalar_subquery())


def _oldest(targets: Sequence[Target]) -> Select[Any]:
    """Selects the number of the oldest queued build for these targets."""
    # A GPU's turn is not spent on builds for the CPU.
    backends = [target.backend for target in targets if not target.is_gpu_fallback]
    labels = [label for target in targets for label in target.labels]
    is_wanted = or_(
        builds.c.wanted.is_(None) & builds.c.backend.in_(backends), builds.c.wanted.in_(labels)
    )
    queued = select(builds.c.number).where(builds.c.state == "queued", is_wanted)
    return queued.order_by(builds.c.number).limit(1).correlate(None)
