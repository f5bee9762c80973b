"""`enginesmith apply`: deploys from a file."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from enginesmith.cli.exits import mistake
from enginesmith.cli.flags import AsJson, ServerFlags, command
from enginesmith.cli.upload import read_tags

DryRun = Annotated[bool, typer.Option("--dry-run", help="Show the plan, and change nothing.")]


@command
def apply(
    file: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A models.toml.")],
    *,
    dry_run: DryRun = False,
    prune: Annotated[
        bool, typer.Option("--prune", help="Delete the models that the file does not name.")
    ] = False,
    tags: Annotated[
        list[str] | None, typer.Option("--tag", help="NAME=VALUE, for each new version.")
    ] = None,
    as_json: AsJson = False,
    flags: ServerFlags,
) -> None:
    """Bring a server to the models and options that a file declares."""
    from enginesmith.cli.client import CommandClient
    from enginesmith.cli.deployment.manifest import read_manifest
    from enginesmith.cli.deployment.plan import (
        Step,
        callees_first,
        carry_out,
        not_live_steps,
        setting_steps,
        upload_step,
    )
    from enginesmith.cli.upload import wait_for_unchanged

    client, steps = CommandClient(flags), list[Step]()
    with ExitStack() as closing:
        declared = read_manifest(file, read_tags(tags) or {}, closing)
        if prune and not declared:
            raise mistake(f"{file} names no model, so --prune would delete them all.")
        present = {model["name"]: model for model in client.models()}
        live = {name: model["live_version"] for name, model in present.items()}
        for name in callees_first({name: one.uses for name, (one, _) in declared.items()}):
            (upload, settings), model = declared[name], present.get(name)
            newest = model["versions"][-1] if model else None
            parts = upload.differences(newest, live) if newest else []
            if newest is None:
                steps.append(upload_step(client, name, upload, "it is new"))
            elif parts:
                reason = f"version {newest['version']} differs: {', '.join(parts)}"
                steps.append(upload_step(client, name, upload, reason))
            else:
                build = newest["builds"][-1]
                wait = partial(wait_for_unchanged, client, build, verbose=False)
                reason = f"version {newest['version']} is the same"
                steps.append(Step(name, "keep", reason, None if build["finished_at"] else wait))
            if parts and model and not (model["pinned"] or upload.extras["stage"]):
                live[name] = None
            live[name] = settings.get("live_version", live.get(name))
            steps += setting_steps(client, name, model, settings, bool(parts) or not model)
            if model and not (upload.extras["stage"] or "live_version" in settings):
                steps += not_live_steps(model, is_replaced=bool(parts))
        others = {
            name: [used for one in present[name]["versions"] for used in one.get("uses") or ()]
            for name in sorted(present.keys() - declared.keys(), reverse=True)
        }
        for name in reversed(callees_first(others)):
            if prune:
                steps.append(Step(name, "delete", "not in the file", partial(client.delete, name)))
            else:
                steps.append(Step(name, "leave", "not in the file; --prune would delete it"))
        carry_out(steps, dry_run, as_json)
