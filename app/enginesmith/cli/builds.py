"""Commands for builds: list, read the log, cancel, download."""

import itertools
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from enginesmith.cli.exits import Exit, Failure, mistake
from enginesmith.cli.flags import AsJson, ServerFlags, command

_REFERENCE = "A build's id or its start, or NAME or NAME:VERSION of a model."
_SHOWN_ID = 8

Build = Annotated[str, typer.Argument(help=_REFERENCE, show_default=False)]


@command
def builds(
    build: Annotated[str, typer.Argument(help=_REFERENCE, show_default=False)] = "",
    *,
    states: Annotated[
        list[str] | None,
        typer.Option("--state", help="queued, running, succeeded, failed or cancelled."),
    ] = None,
    limit: Annotated[int, typer.Option(min=1, max=10**6, help="The most to list.")] = 20,
    as_json: AsJson = False,
    flags: ServerFlags,
) -> None:
    """List builds, newest first, or show one with its findings."""
    from enginesmith.cli.client import CommandClient, split_version
    from enginesmith.cli.report import describe_precision, show_report
    from enginesmith.cli.terminal import age, duration, say, show_json, show_table, state

    client, wanted = CommandClient(flags), [one.strip().lower() for one in states or ()]
    if build:
        found = client.find_builds(build)
        if (one := found[0])["model"] != split_version(build)[0]:
            title = f"Build {one['id']} of {one['model']}:{one['version']}: {one['state']}"
            return show_json(one) if as_json else show_report(title, one)
        found = [one for one in found if not wanted or one["state"] in wanted][:limit]
    else:
        found = list(itertools.islice(client.items("/builds", limit, state=wanted), limit))
    if as_json:
        return show_json({"items": found})
    if not found:
        return say("There are no such builds.")

    rows = []
    for one in found:
        took, progress = None, one["progress"]
        if one["state"] == "running":
            took = f"{progress['phase']} {progress['fraction']:.0%}"
        elif one["started_at"] and one["finished_at"]:
            took = duration(one["started_at"], one["finished_at"])
        names = (one["id"][:_SHOWN_ID], f"{one['model']}:{one['version']}")
        engine = (one["backend"], describe_precision(one))
        shown = state(one["state"]) + (", staged" if one.get("staged") else "")
        rows.append((*names, shown, *engine, took, age(one["created_at"])))
    show_table(("BUILD", "MODEL", "STATE", "BACKEND", "PRECISION", "TOOK", "QUEUED"), rows)
    for needed in dict.fromkeys(one["waiting_for"] for one in found if one["waiting_for"]):
        say(f"Waiting for {needed}", "yellow")
    return None


@command
def logs(
    build: Build,
    *,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Until the build ends.")] = False,
    as_json: AsJson = False,
    flags: ServerFlags,
) -> None:
    """Print a build's log. For a model, that of its newest build."""
    from enginesmith.cli.client import CommandClient
    from enginesmith.cli.terminal import say, show_json

    client = CommandClient(flags)
    build_id = client.find_builds(build)[0]["id"]
    for line in client.logs(build_id, follow=follow):
        if as_json:
            show_json({"line": line}, indent=None)
        else:
            say(line)
    if follow:
        ending = client.build(build_id)
        if not ending["finished_at"]:
            raise Failure(Exit.UNAVAILABLE, "The log stopped before the build did.", "unreachable")
        if ending["state"] != "succeeded":
            raise typer.Exit(Exit.FAILED)


@command
def cancel(build: Build, *, as_json: AsJson = False, flags: ServerFlags) -> None:
    """Stop a queued or running build. For a model, the newest such."""
    from enginesmith.cli.client import CommandClient
    from enginesmith.cli.terminal import say, show_json

    client = CommandClient(flags)
    chosen = max(client.find_builds(build), key=lambda one: one["finished_at"] is None)
    cancelled = client.cancel(chosen["id"])
    if as_json:
        show_json(cancelled)
    else:
        say(f"Cancelled build {chosen['id']} of {chosen['model']}:{chosen['version']}.")


@command
def download(
    build: Build,
    *,
    onnx: Annotated[bool, typer.Option("--onnx", help="The graph as it was compiled.")] = False,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="A file, or a folder to put it in.")
    ] = Path(),
    force: Annotated[bool, typer.Option("--force", help="Replace an existing file.")] = False,
    as_json: AsJson = False,
    flags: ServerFlags,
) -> None:
    """Save a build's engine. For a model, the one that serves."""
    from enginesmith.cli.client import CommandClient, model_path, serving_build, split_version
    from enginesmith.cli.progress import with_bar
    from enginesmith.cli.terminal import say, show_json
    from enginesmith.client import downloads

    client, (name, version) = CommandClient(flags), split_version(build)
    chosen = client.find_builds(build)[0]
    if chosen["model"] == name:
        chosen = serving_build(client.get(model_path(name)), version)
    with client.stream("GET", f"/builds/{chosen['id']}/{'onnx' if onnx else 'engine'}") as response:
        output = downloads.destination(response, output)
        if output.exists() and not (force and output.is_file()):
            raise mistake(f"{output} exists. Name another with --output, or add --force.")
        size = int(response.headers.get("content-length", 0)) or None
        with closing(with_bar(f"Saving {output.name}", response.iter_bytes(), size)) as chunks:
            digest = downloads.save(response, chunks, output)
    saved = {"path": str(output), "bytes": output.stat().st_size, "sha256": digest}
    if as_json:
        show_json({"build": chosen["id"], **saved})
    else:
        say(f"Saved {output} ({saved['bytes']:,} bytes).")
