"""Commands for keys, and for the record of changes."""

import itertools
import json
from typing import Annotated

import typer

from enginesmith.cli.flags import AsJson, ServerFlags, command

Name = Annotated[str, typer.Argument(help="The key's name.", show_default=False)]


@command
def keys(*, as_json: AsJson = False, flags: ServerFlags) -> None:
    """List the named keys."""
    from enginesmith.cli.client import CommandClient
    from enginesmith.cli.terminal import age, say, show_json, show_table

    found = CommandClient(flags).keys()
    if as_json:
        return show_json({"items": found})
    if not found:
        return say("There are no named keys. Add one: enginesmith add-key NAME --role admin")
    rows = (
        (key["name"], key["role"], ",".join(key["models"] or ["all"]), age(key["created_at"]))
        for key in found
    )
    return show_table(("KEY", "ROLE", "MODELS", "MADE"), rows)


@command
def add_key(
    name: Name,
    *,
    role: Annotated[str, typer.Option(help="admin or infer.")] = "infer",
    models: Annotated[
        list[str] | None,
        typer.Option(help="Limit it to names like 'team-a-*,shared'.", show_default="all"),
    ] = None,
    as_json: AsJson = False,
    flags: ServerFlags,
) -> None:
    """Make a key, and print its secret this once."""
    from enginesmith.cli.client import CommandClient
    from enginesmith.cli.terminal import err, say, show_json

    # An empty one, as from a shell variable that is not set, is refused and never means all.
    patterns = models and [one for given in models for one in given.split(",")]
    made = CommandClient(flags).add_key(name, role, patterns or None)
    if as_json:
        return show_json(made)
    say(f"Made the key {made['name']}. Keep its secret, as it is not shown again.", console=err)
    return say(made["key"])


@command
def revoke_key(name: Name, *, as_json: AsJson = False, flags: ServerFlags) -> None:
    """End a key on every host."""
    from enginesmith.cli.client import CommandClient
    from enginesmith.cli.terminal import say, show_json

    CommandClient(flags).revoke_key(name)
    if as_json:
        show_json({"name": name.strip(), "revoked": True})
    else:
        say(f"Revoked the key {name.strip()}.")


@command
def events(
    model: Annotated[str, typer.Argument(help="Only this model's.", show_default=False)] = "",
    *,
    by: Annotated[str, typer.Option(help="Only those of this key.", show_default=False)] = "",
    limit: Annotated[int, typer.Option(min=1, help="The most to show.")] = 20,
    as_json: AsJson = False,
    flags: ServerFlags,
) -> None:
    """List who changed what, newest first."""
    from enginesmith.cli.client import CommandClient
    from enginesmith.cli.terminal import age, say, show_json, show_table

    found = list(itertools.islice(CommandClient(flags).events(model.strip(), by.strip()), limit))
    if as_json:
        return show_json({"items": found})
    if not found:
        return say("There are no such events.")
    rows = (
        (
            age(event["time"]),
            event["key"] if event["request_id"] else "(the service)",
            event["action"],
            ":".join(str(part) for part in (event["model"], event["version"]) if part) or None,
            " ".join(f"{name}={_brief(value)}" for name, value in event["details"].items()),
        )
        for event in found
    )
    return show_table(("WHEN", "KEY", "ACTION", "MODEL", "DETAILS"), rows)


def _brief(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
