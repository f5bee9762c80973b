"""The little that a host must know of every model in order to decide what serves."""

from collections import defaultdict
from dataclasses import dataclass, replace

from sqlalchemy import select

from enginesmith.catalog.database import Database
from enginesmith.catalog.records import BuildRecord, BuildState
from enginesmith.catalog.tables import as_record, builds, models, revision, versions
from enginesmith.core.trials import Trial

_FETCHED_AT_ONCE = 500


@dataclass(frozen=True)
class VersionStock:
    active_build: str | None
    # Succeeded builds, newest first.
    engines: list[BuildRecord]
    newest_build: str
    newest_state: BuildState
    staged: bool = False

    @property
    def candidates(self) -> list[BuildRecord]:
        """The engines that may serve, the best first. A pinned one's repeats stand in for it."""
        unstaged = [build for build in self.engines if not build.staged]
        pinned = next((build for build in self.engines if build.id == self.active_build), None)
        if pinned is None:
            return unstaged
        return [pinned, *(build for build in unstaged if build.repeats(pinned))]


@dataclass(frozen=True)
class ModelStock:
    pinned_version: int | None
    keep_loaded: bool
    versions: dict[int, VersionStock]
    replicas: int = 1
    isolated: bool = False
    canary: Trial | None = None
    shadow: Trial | None = None
    # When its oldest version was uploaded, in seconds since the epoch.
    created: int = 0


class Inventory:
    """Reads each succeeded build once. Only its verification, batching and staging change."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._revision = -1
        self._engines: dict[str, BuildRecord] = {}

    def read_if_changed(self) -> dict[str, ModelStock] | None:
        columns = builds.c["id", "model", "version", "state", "staged"]
        with self._database.read() as connection:
            current = connection.execute(select(revision.c.number)).scalar_one()
            if current == self._revision:
                return None
            model_rows = {row.name: row for row in connection.execute(select(models))}
            version_rows = connection.execute(
                select(
                    *versions.c["model", "version", "active_build", "staged", "created_at"]
                ).order_by(versions.c.version)
            ).all()
            build_rows = connection.execute(select(*columns).order_by(builds.c.number.desc())).all()
            succeeded = [row.id for row in build_rows if row.state == "succeeded"]
            unread = [build_id for build_id in succeeded if not self._is_final(build_id)]
            for start in range(0, len(unread), _FETCHED_AT_ONCE):
                query = select(builds).where(
                    builds.c.id.in_(unread[start : start + _FETCHED_AT_ONCE])
                )
                self._engines |= {
                    row.id: as_record(BuildRecord, row) for row in connection.execute(query)
                }
        self._engines = {build_id: self._engines[build_id] for build_id in succeeded}
        self._revision = current

        builds_of = defaultdict(list)
        for row in build_rows:
            builds_of[row.model, row.version].append(row)
            if (engine := self._engines.get(row.id)) and engine.staged != row.staged:
                self._engines[row.id] = replace(engine, staged=row.staged)
        stock: dict[str, ModelStock] = {}
        for name, number, active_build, staged, uploaded in version_rows:
            model, rows = model_rows[name], builds_of[name, number]
            engines = [self._engines[row.id] for row in rows if row.state == "succeeded"]
            if name not in stock:
                wishes = (model.replicas, model.isolated, model.canary, model.shadow)
                stock[name] = ModelStock(
                    model.pinned_version, model.keep_loaded, {}, *wishes, int(uploaded.timestamp())
                )
            newest = (rows[0].id, rows[0].state)
            stock[name].versions[number] = VersionStock(active_build, engines, *newest, staged)
        return stock

    def _is_final(self, build_id: str) -> bool:
        build = self._engines.get(build_id)
        return build is not None and not (awaits_verification(build) or awaits_proof(build))


def awaits_proof(build: BuildRecord) -> bool:
    return build.signature is not None and build.signature.awaits_proof


def awaits_verification(build: BuildRecord) -> bool:
    has_reference = build.artifacts is not None and build.artifacts.reference is not None
    return has_reference and (build.verification is None or build.verification.passed is None)
