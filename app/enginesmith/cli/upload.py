"""`enginesmith upload`."""

from __future__ import annotations

import json
import uuid
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from enginesmith.cli.exits import Exit, Failure, mistake
from enginesmith.cli.flags import AsJson, BuildFlags, ServerFlags, VersionFlags, command
from enginesmith.cli.published import ExportFlags, ModelArgument, OnnxChoice, open_source
from enginesmith.core.errors import ServiceError
from enginesmith.core.names import require_name
from enginesmith.options.version import parse_tags, take_version_options

if TYPE_CHECKING:
    from enginesmith.api.routes.schemas import Accepted
    from enginesmith.cli.client import CommandClient


@command
def upload(
    model: ModelArgument,
    *,
    onnx: OnnxChoice = "",
    name: Annotated[str, typer.Option(help="The model's.", show_default="the file's stem")] = "",
    data: Annotated[
        list[Path] | None,
        typer.Option(
            exists=True,
            dir_okay=False,
            help="Weight files that are not beside it, or a pipeline's files.",
        ),
    ] = None,
    tags: Annotated[
        list[str] | None, typer.Option("--tag", "--tags", help="NAME=VALUE, or a JSON object.")
    ] = None,
    version_flags: VersionFlags,
    wait: Annotated[bool, typer.Option(help="Follow the build until it serves.")] = True,
    verbose: Annotated[bool, typer.Option("--verbose", help="Keep the log on screen.")] = False,
    as_json: AsJson = False,
    export_flags: ExportFlags,
    build: BuildFlags,
    flags: ServerFlags,
) -> None:
    """Upload a model as a new version, and follow its build."""
    from enginesmith.cli.client import CommandClient
    from enginesmith.cli.progress import watch_build
    from enginesmith.cli.report import show_report
    from enginesmith.cli.terminal import err, say, show_json

    name, client, key = (
        name.strip() and require_name(name.strip()),
        CommandClient(flags),
        uuid.uuid4().hex,
    )
    with open_source(model, onnx, build, export_flags) as source:
        source.build.checked_options()
        take_version_options(dict(vars(version_flags)))  # Refuses a mistake before the upload.
        client.get("/builds", limit=1)
        options: dict[str, Any] = {
            **source.build.form_fields(),
            **source.build.form_files(),
            "data": data,
        }
        options |= {"name": name or None, "tags": read_tags(tags)}
        if source.name:  # The service then judges a folder's name as it does a file's.
            options["file_name"] = f"{source.name}.onnx"
        options |= {flag: value for flag, value in vars(version_flags).items() if value}
        reply: Mapping[str, Any] = send_with_bar(client, source.model, key, options)
    title, build_id = f"{reply['name']} version {reply['version']}", reply["build"]["id"]
    if not reply.get("changed", True):
        if wait:
            reply = {**reply, "build": wait_for_unchanged(client, reply["build"], verbose)}
        show_json(reply) if as_json else say(f"{title} is the same, so nothing changed.")
        return _say_if_not_live(client, reply)
    if not wait:
        return show_json(reply) if as_json else say(f"Uploaded {title}. Its build is {build_id}.")

    say(f"Uploaded {title}. Its build is {build_id}.", console=err)
    try:
        watch_build(client, reply["build"], verbose)
        with err.status("Loading the engine"):
            # Under the same key, this waits for the first upload's engine to load.
            reply = client.call("POST", "/models?wait=true", headers={"Idempotency-Key": key})
    except KeyboardInterrupt:
        message = f"The build goes on. To stop it: enginesmith cancel {build_id}"
        raise Failure(Exit.INTERRUPTED, message, "interrupted", build=reply["build"]) from None
    except ServiceError as error:
        if "build" not in error.details:
            raise
        reply = error.body()

    outcome: Any = reply["build"]
    if as_json:
        show_json(reply)
    else:
        ending = {"succeeded": "is built", "failed": "does not build", "cancelled": "was cancelled"}
        show_report(f"{title} {ending[outcome['state']]}", outcome)
    if "error" in reply:
        if not any(finding["severity"] == "error" for finding in outcome["findings"]):
            say(reply["error"], "red", err)
        raise typer.Exit(Exit.FAILED)
    return _say_if_not_live(client, reply)


def _say_if_not_live(client: CommandClient, reply: Mapping[str, Any]) -> None:
    from enginesmith.cli.terminal import err, say

    if reply.get("staged"):
        staged = f"{reply['name']}:{reply['version']}"
        steps = f"enginesmith compare {staged}, then enginesmith promote {staged}"
        say(f"It is staged, and answers only requests that name it. Next: {steps}", "yellow", err)
        return
    entry = client.model(reply["name"])
    if entry["pinned"] and entry["live_version"] != reply["version"]:
        pin = f"It is not live, as version {entry['live_version']} is pinned."
        say(f"{pin} Undo that with: enginesmith rollback {entry['name']} --latest", "yellow", err)


def read_tags(given: list[str] | None) -> dict[str, str] | None:
    tags: dict[str, str] = {}
    for text in given or ():
        name, equals, value = (part.strip() for part in text.partition("="))
        if not (equals or name.startswith("{")):
            raise mistake(f"Write a tag as NAME=VALUE, not '{text[:80]}'.")
        tags |= parse_tags(text if name.startswith("{") else json.dumps({name: value}))
    return tags or None


def wait_for_unchanged(
    client: CommandClient, build: Mapping[str, Any], verbose: bool
) -> Mapping[str, Any]:
    """Waits for the build of a version that was there already.

    Another job may have uploaded it a moment ago.
    """
    from enginesmith.cli.progress import watch_build

    if build["state"] != "succeeded":
        watch_build(client, build, verbose)
        build = client.build(build["id"])
    if build["state"] != "succeeded":
        message = build["error"] or "The build was cancelled."
        raise Failure(Exit.FAILED, message, f"build_{build['state']}", build=build)
    return build


def send_with_bar(
    client: CommandClient, model: Path, key: str, options: Mapping[str, Any]
) -> Accepted:
    from enginesmith.cli.progress import with_bar

    with ExitStack() as bars:

        def progress(chunks: Iterable[bytes], size: int) -> Iterable[bytes]:
            bars.close()  # That of an attempt that was told to wait.
            return bars.enter_context(closing(with_bar(f"Uploading {model.name}", chunks, size)))

        return client.upload(model, wait=False, idempotency_key=key, progress=progress, **options)
