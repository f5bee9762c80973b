"""Finds the builds that an older release batched or read, and stores what a new check finds.

Each build is amended in place, so its engine, its pins and its place in a release stay.
"""

from sqlalchemy import Update, and_, func, or_, select, update

from enginesmith.catalog.builds import append_log
from enginesmith.catalog.database import Database
from enginesmith.catalog.records import BuildRecord
from enginesmith.catalog.tables import as_record, builds, models
from enginesmith.core.findings import Finding
from enginesmith.core.signature import PROOF_REVISION, READING_REVISION, Signature

# A claim only saves work. If it runs out early, a second worker comes to the same decision.
_CLAIM_SECONDS = 60.0

_AWAITS_PROOF = and_(
    builds.c.signature["batchable"].as_boolean(),
    func.coalesce(builds.c.signature["proof_revision"].as_integer(), 0) < PROOF_REVISION,
)
_MAY_BE_MISREAD = and_(
    builds.c.signature["family"].as_string().is_not(None),
    func.coalesce(builds.c.signature["reading_checked"].as_integer(), 0) < READING_REVISION,
)
_IS_DUE = and_(builds.c.state == "succeeded", or_(_AWAITS_PROOF, _MAY_BE_MISREAD))


class Rechecks:
    def __init__(self, database: Database) -> None:
        self._database = database

    def claim(self) -> BuildRecord | None:
        """Takes a build that awaits its recheck. Those of pinned and newest versions come first."""
        now = self._database.now()
        is_free = func.coalesce(builds.c.lease_until, 0) < now
        live = func.coalesce(models.c.pinned_version, models.c.last_version)
        first = (
            select(builds.c.number)
            .join(models, models.c.name == builds.c.model)
            .where(_IS_DUE, is_free)
            .order_by(func.abs(live - builds.c.version), builds.c.number.desc())
            .limit(1)
        )
        while True:
            with self._database.read() as connection:
                if (number := connection.scalar(first)) is None:
                    return None
            claim = update(builds).where(builds.c.number == number, is_free)
            claim = claim.values(lease_until=now + _CLAIM_SECONDS).returning(builds)
            with self._database.write() as connection:
                if row := connection.execute(claim).first():
                    return as_record(BuildRecord, row)

    def finish(self, build: BuildRecord, signature: Signature, findings: list[Finding]) -> None:
        kept = [f for f in build.findings if signature.padding or f.code != "padding_proved"]
        kept = [finding for finding in kept if finding.code != "misread"]
        lost = [finding for finding in findings if finding.code != "padding_proved"]
        verdict = " ".join(finding.message for finding in lost) or "The decision stands."
        change = _if_due(build).values(signature=signature, findings=[*kept, *lost])
        with self._database.change() as connection:
            if connection.execute(change).rowcount:
                was_unproved = build.signature is not None and build.signature.awaits_proof
                subject = "batching" if was_unproved else "task"
                line = f"A newer release has checked the {subject} again. {verdict}\n"
                append_log(connection, build.id, line)

    def postpone(self, build: BuildRecord, seconds: float) -> None:
        change = _if_due(build).values(lease_until=self._database.now() + seconds)
        with self._database.write() as connection:
            connection.execute(change)


def _if_due(build: BuildRecord) -> Update:
    return update(builds).where(builds.c.id == build.id, _IS_DUE)
