"""Writes down the order in which a model's builds went live, and which ones a rollback left."""

from sqlalchemy import Connection, update

from enginesmith.catalog.records import BuildRecord, Model
from enginesmith.catalog.succession import live_build, original_of
from enginesmith.catalog.tables import builds


def note_live(connection: Connection, model: Model) -> None:
    """Puts the live build last in the history. Call it after any change to what is live."""
    if live := live_build(model):
        build = original_of(model, live)
        last = max(one.went_live or 0 for one in model.builds)
        if build.went_live != last:
            connection.execute(update(builds).filter_by(id=build.id).values(went_live=last + 1))


def note_choice(connection: Connection, model: Model, chosen: BuildRecord) -> None:
    """Lets rollbacks return to a build again, as someone has chosen it by name."""
    row = update(builds).filter_by(id=original_of(model, chosen).id)
    connection.execute(row.values(rolled_back=False))


def note_return(connection: Connection, model: Model, target: BuildRecord) -> None:
    """Marks the builds that a return to `target` leaves: those that were live after it."""
    target = original_of(model, target)
    was_live = [build for build in model.builds if build.went_live]
    if target.went_live and not target.rolled_back:
        left = [build.id for build in was_live if (build.went_live or 0) > target.went_live]
    else:
        left = [build.id for build in was_live if is_older(target, build)]
    connection.execute(update(builds).where(builds.c.id.in_(left)).values(rolled_back=True))


def is_older(one: BuildRecord, other: BuildRecord) -> bool:
    return (one.version, one.number) < (other.version, other.number)
