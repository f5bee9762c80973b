"""The versions that pipelines use. Each must outlive the pipelines that are fixed to it."""

from collections.abc import Mapping

from sqlalchemy import Connection, select

from enginesmith.catalog.records import Upload
from enginesmith.catalog.tables import builds, versions
from enginesmith.core.errors import Conflict
from enginesmith.core.keys import CALLER
from enginesmith.core.options.values import invalid_option

_NAMED = 5


def require_usable(connection: Connection, pipeline: str, uses: Mapping[str, int]) -> None:
    """Refuses a version that is gone, and any that leads back to the pipeline's own name."""
    unseen = [([name], name, version) for name, version in uses.items()]
    seen = set()
    while unseen:
        path, name, version = unseen.pop()
        if name == pipeline:
            circle = " -> ".join((pipeline, *path))
            raise invalid_option("uses", f"a pipeline cannot call itself, as in {circle}.")
        if (name, version) in seen:
            continue
        seen.add((name, version))
        upload: Upload | None = connection.scalar(
            select(versions.c.upload).filter_by(model=name, version=version)
        )
        if upload is None:
            raise invalid_option("uses", f"'{name}' has no version {version}.")
        unseen += [([*path, used], used, number) for used, number in (upload.uses or {}).items()]


def require_unused(connection: Connection, name: str, version: int | None) -> None:
    """Refuses to delete a version, or with None a model, that a pipeline uses."""
    is_pipeline = select(builds.c.id).where(
        builds.c.model == versions.c.model,
        builds.c.version == versions.c.version,
        builds.c.backend == "python",
    )
    pipelines = select(*versions.c["model", "version", "upload"]).where(is_pipeline.exists())
    users = [
        (row.model, row.version)
        for row in connection.execute(pipelines.order_by(*versions.c["model", "version"]))
        if name in row.upload.uses and version in (None, row.upload.uses[name])
    ]
    if not users:
        return
    shown = [f"{model}:{number}" for model, number in users if CALLER.get().sees(model)][:_NAMED]
    if others := len(users) - len(shown):
        shown.append(f"{others} more" if shown else "a pipeline that this key may not see")
    subject = f"'{name}'" if version is None else f"Version {version} of '{name}'"
    message = f"{subject} is used by {', '.join(shown)}. Delete those versions first."
    raise Conflict(message, "in_use")
