"""Commands for models and their versions."""

import sys
from collections.abc import Mapping
from typing import Annotated, Any

import typer

from enginesmith.cli.exits import mistake
from enginesmith.cli.flags import AsJson, ServerFlags, command

Model = Annotated[str, typer.Argument(help="NAME, or NAME:VERSION.", show_default=False)]


@command
def models(
    model: Annotated[
        str, typer.Argument(help="Show this one's versions.", show_default=False)
    ] = "",
    *,
    as_json: AsJson = False,
    flags: ServerFlags,
) -> None:
    """List the models, or the versions of one."""
    from enginesmith.cli.client import CommandClient, model_path, serving_build, split_version
    from enginesmith.cli.releases import show_trials
    from enginesmith.cli.report import describe_precision
    from enginesmith.cli.terminal import age, say, show_json, show_table, state

    client = CommandClient(flags)
    name, number = split_version(model) if model else ("", None)
    found = [client.get(model_path(name))] if name else list(client.items("/models"))
    if number:
        found[0]["versions"] = [client.get(model_path(name, number))]
    if as_json:
        one = found[0]["versions"][0] if number else found[0] if name else None
        return show_json(one or {"items": found})
    if not found:
        return say("There are no models yet. Add one: enginesmith upload model.onnx")

    rows, reasons = [], []
    for entry in found:
        versions = entry["versions"]
        live = [one for one in versions if one["version"] == entry["live_version"]]
        for version in versions if name else live or versions[-1:]:
            build, serving = serving_build(entry, version["version"]), version["serving"]
            mark = ("pinned" if entry["pinned"] else "yes") if version in live else None
            mark = mark or _role(entry, version)
            reference = f"{entry['name']}:{version['version']}"
            engine = (build["backend"], describe_precision(build), state(build["state"]))
            rows.append(
                (reference, mark, state(serving["state"]), *engine, age(version["created_at"]))
            )
            reasons += [f"{reference}: {serving['reason']}"] if name and serving["reason"] else []
    show_table(("MODEL", "LIVE", "SERVING", "BACKEND", "PRECISION", "BUILD", "UPLOADED"), rows)
    for reason in reasons:
        say(reason, "dim")
    for entry in found:
        show_trials(client, entry)
    return None


@command
def delete(
    model: Model,
    *,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    as_json: AsJson = False,
    flags: ServerFlags,
) -> None:
    """Delete a model, or one version, with its builds."""
    from enginesmith.cli.client import CommandClient, model_path, split_version
    from enginesmith.cli.terminal import err, say, show_json

    client, (name, version) = CommandClient(flags), split_version(model)
    what = f"version {version} of {name}" if version else f"{name} and all its versions"
    if version and (consequence := _after_deleting(client.get(model_path(name)), version)):
        say(consequence, "yellow", err)
    if not yes:
        client.get(model_path(name, version))
        if not sys.stdin.isatty():
            raise mistake(f"There is no terminal to ask on. Add --yes to delete {what}.")
        typer.confirm(f"Delete {what}?", abort=True, err=True)
    client.call("DELETE", model_path(name, version))
    if as_json:
        show_json({"name": name, "version": version, "deleted": True})
    else:
        say(f"Deleted {what}.")


def _role(model: Mapping[str, Any], version: Mapping[str, Any]) -> str | None:
    trials = {role: model.get(role) or {} for role in ("canary", "shadow")}
    roles = [role for role, trial in trials.items() if trial.get("version") == version["version"]]
    return ", ".join(roles) or ("staged" if version.get("staged") else None)


def _after_deleting(model: Mapping[str, Any], version: int) -> str | None:
    if version != model["live_version"]:
        return None
    successor = model["live_if_deleted"]
    if successor is None:
        outcome = "No other version can answer here."
    elif not model["pinned"]:
        outcome = f"Version {successor} will answer."
    elif successor < version:
        outcome = f"The pin moves to version {successor}, which will answer."
    else:
        outcome = f"No older one can take its pin, so the newer version {successor} will answer."
    return f"Version {version} is live. {outcome}"
