"""`enginesmith rollback`."""

from typing import Annotated

import typer

from enginesmith.cli.exits import mistake
from enginesmith.cli.flags import AsJson, ServerFlags, command


@command
def rollback(
    model: Annotated[
        str, typer.Argument(help="NAME, NAME:VERSION, or a build's id.", show_default=False)
    ],
    *,
    latest: Annotated[bool, typer.Option("--latest", help="Follow the newest again.")] = False,
    as_json: AsJson = False,
    flags: ServerFlags,
) -> None:
    """Pin what was live before, or what is named, and end the canary and the shadow."""
    from enginesmith.cli.client import CommandClient, serving_build
    from enginesmith.cli.releases import show_trials
    from enginesmith.cli.terminal import say, show_json

    client = CommandClient(flags)
    name, version, build = client.find_target(model)
    if latest and version:
        raise mistake("Name a version or give --latest, not both.")
    before = client.model(name)
    if latest:
        after = client.update_model(name, live_version=None)
    else:
        after = client.rollback(name, version, build=build)
    if as_json:
        return show_json(after)
    if ended := [role for role in ("canary", "shadow") if before.get(role) and not after.get(role)]:
        say(f"Ended the {' and the '.join(ended)}.")
    if after["pinned"]:
        engine = serving_build(dict(after), None)["id"][:8]
        pin = f"{name} is pinned to version {after['live_version']}, on build {engine}."
        # Behind an earlier pin, the newest version may be one that was left, or never live.
        left = serving_build(dict(before), None)["id"][:8]
        undo = left if before["pinned"] else f"{name} --latest"
        say(pin if undo == engine else f"{pin} Undo: enginesmith rollback {undo}")
    else:
        say(f"{name} follows its newest version. Live: {after['live_version'] or 'none'}.")
    return show_trials(client, after)
