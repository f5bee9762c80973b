"""Commands that move a model's requests: promote, canary and shadow."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer

from enginesmith.cli.exits import mistake
from enginesmith.cli.fixes import with_flags
from enginesmith.cli.flags import AsJson, ServerFlags, command

if TYPE_CHECKING:
    from enginesmith.cli.client import CommandClient

Target = Annotated[
    str, typer.Argument(help="NAME:VERSION, or a build's id or its start.", show_default=False)
]
End = Annotated[bool, typer.Option("--end", help="End it. The model's name is enough.")]
Share = Annotated[str, typer.Option(help="Of the requests that name no version: 0.1 or 10%.")]


@command
def promote(target: Target, *, as_json: AsJson = False, flags: ServerFlags) -> None:
    """Make a version or a build live, and end its canary."""
    from enginesmith.cli.client import CommandClient
    from enginesmith.cli.terminal import say, show_json

    client = CommandClient(flags)
    name, version, build = client.find_target(target)
    if version is None:
        raise mistake(f"Name what to promote: {name}:VERSION, or a build.")
    model = client.promote(name, version, build=build)
    if as_json:
        return show_json(model)
    say(f"Version {version} of {name} is live{', and pinned' if model['pinned'] else ''}.")
    return show_trials(client, model)


@command
def canary(
    target: Target,
    *,
    share: Share = "10%",
    end: End = False,
    as_json: AsJson = False,
    flags: ServerFlags,
) -> None:
    """Let a version answer a share of the requests. It ends by itself if it fails more often."""
    _change("canary", target, None if end else _parse_share(share), as_json, flags)


@command
def shadow(
    target: Target,
    *,
    share: Share = "100%",
    end: End = False,
    as_json: AsJson = False,
    flags: ServerFlags,
) -> None:
    """Copy a share of the requests to a version, and compare its answers with the live ones."""
    _change("shadow", target, None if end else _parse_share(share), as_json, flags)


def show_trials(client: "CommandClient", model: Mapping[str, Any]) -> None:
    """Prints the canary, the shadow with its agreement, and what this server warns of."""
    from enginesmith.cli.terminal import age, err, say

    def named(trial: Mapping[str, Any]) -> str:
        build = f", build {trial['build'][:8]}," if trial["build"] else ""
        return f"{model['name']}:{trial['version']}{build}"

    for role, verb in (("canary", "answers"), ("shadow", "gets copies of")):
        if trial := model.get(role):
            say(f"{named(trial)} is the {role}, and {verb} {trial['share'] * 100:g}% of requests.")
    for one in client.usage(model["name"])["current_trials"] if model.get("shadow") else ():
        if found := one["agreement"]:
            counts = f"{found['agreed']:,} of {found['compared']:,}"
            say(f"It agrees with the live version on {counts} requests ({found['share']:.1%}).")
    if failed := model.get("failed_canary"):
        say(
            f"The canary {named(failed)} ended {age(failed['ended_at'])}. {failed['reason']}", "red"
        )
    for warning in model.get("warnings", ()):
        say(f"{warning['message']} {with_flags(warning['fix_parts'])}", "yellow", err)


def _change(role: str, target: str, share: float | None, as_json: bool, flags: ServerFlags) -> None:
    from enginesmith.cli.client import CommandClient
    from enginesmith.cli.terminal import say, show_json

    client = CommandClient(flags)
    name, version, build = client.find_target(target)
    if share and version is None:
        raise mistake(f"Name the {role}: {name}:VERSION, or a build. Or give --end.")
    trial = share and {"version": version, "build": build, "share": share}
    model = client.update_model(name, **{role: trial})
    if as_json:
        return show_json(model)
    if not trial:
        say(f"{name} has no {role} now.")
    return show_trials(client, model)


def _parse_share(text: str) -> float:
    number = text.strip()
    try:
        share = float(number[:-1]) / 100 if number.endswith("%") else float(number)
    except ValueError:
        share = 0
    if not 0 < share <= 1:
        raise mistake(f"--share is '{text[:40]}'. Give more than 0 and at most 1, as 0.1 or 10%.")
    return share
