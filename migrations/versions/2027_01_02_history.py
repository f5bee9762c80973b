"""The order in which builds went live, worked out from the versions and the events so far."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"

_FLAG, _TIME = sa.Boolean(), sa.DateTime(timezone=True)
_models = sa.table("models", sa.column("name"), sa.column("pinned_version"))
_versions = sa.table(
    "versions",
    *map(sa.column, ("model", "version", "active_build")),
    sa.column("staged", _FLAG),
    sa.column("created_at", _TIME),
)
_builds = sa.table(
    "builds",
    *map(sa.column, ("number", "id", "model", "version", "state", "rebuild_key", "went_live")),
    sa.column("staged", _FLAG),
    sa.column("rolled_back", _FLAG),
)
_events = sa.table(
    "events",
    *map(sa.column, ("id", "action", "model", "version")),
    sa.column("time", _TIME),
    sa.column("details", sa.JSON()),
)


def upgrade() -> None:
    op.add_column("builds", sa.Column("went_live", sa.Integer(), nullable=True))
    for table, name in (("builds", "rolled_back"), ("versions", "pinned_by_rollback")):
        op.add_column(table, sa.Column(name, _FLAG, nullable=False, server_default=sa.false()))
    for name, pinned in op.get_bind().execute(sa.select(_models)).all():
        _write_history(name, pinned)


def _write_history(name: str, pinned: int | None) -> None:
    """Takes the versions up to the live one in their order, and then that one's own rebuilds."""
    versions = {row.version: row for row in _rows(_versions, name, "version") if not row.staged}
    engines: dict[int, list[str]] = {}
    for build in _rows(_builds, name, "number"):
        if build.state == "succeeded" and build.version in versions and not build.staged:
            own = engines.setdefault(build.version, [])
            # What a host queued by itself stands for the build that it repeats.
            if build.rebuild_key is None and versions[build.version].active_build not in own:
                own.append(build.id)
    live = pinned or max(engines, default=0)
    left, never_live = _passed_over(name, list(versions.values()))
    left |= {number for number in versions if number > live} - never_live
    earlier = [n for n in sorted(engines) if n < live and n not in left | never_live]
    history = [build for n in earlier for build in engines[n][-1:]] + engines.get(live, [])
    for place, build_id in enumerate(history, 1):
        op.execute(_builds.update().where(_builds.c.id == build_id).values(went_live=place))
    of_left = (_builds.c.model == name) & _builds.c.version.in_(left - {live})
    op.execute(_builds.update().where(of_left).values(rolled_back=True))


def _passed_over(name: str, versions: list[sa.Row[Any]]) -> tuple[set[int], set[int]]:
    """Returns the versions that a pin left, and those that it kept from ever going live."""
    left: set[int] = set()
    never_live: set[int] = set()
    is_pinned = False
    for event in _rows(_events, name, "id"):
        known = {one.version for one in versions if one.created_at <= event.time}
        chosen = event.version if event.action == "promoted" else None
        if event.action in ("uploaded", "refitted") and is_pinned:
            never_live.add(event.version)
        elif event.action == "deleted" and event.version is None:
            is_pinned = False
        elif event.action == "model_changed" and "live_version" in event.details:
            chosen = event.details["live_version"]
            if is_pinned := chosen is not None:
                left |= {number for number in known if number > chosen} - never_live
            else:
                never_live.discard(max(known, default=0))
        left -= {chosen}
        never_live -= {chosen}
    return left, never_live


def _rows(table: sa.TableClause, model: str, order: str) -> Sequence[sa.Row[Any]]:
    query = sa.select(table).where(table.c.model == model).order_by(table.c[order])
    return op.get_bind().execute(query).all()
