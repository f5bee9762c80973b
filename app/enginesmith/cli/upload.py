"""`enginesmith upload`."""

from __future__ import annotations

import mmap
import uuid
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from enginesmith.cli.exits import Exit, Failure
from enginesmith.cli.flags import AsJson, BuildFlags, ServerFlags, command

if TYPE_CHECKING:
    from enginesmith.cli.server import Document, Server

# How ONNX spells the key that names a tensor's weight file.
_LOCATION = b"\n\x08location\x12"


@command
def upload(
    model: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="An ONNX file.")],
    *,
    name: Annotated[str, typer.Option(help="The model's.", show_default="the file's stem")] = "",
    data: Annotated[
        list[Path] | None,
        typer.Option(exists=True, dir_okay=False, help="Weight files that are not beside it."),
    ] = None,
    wait: Annotated[bool, typer.Option(help="Follow the build until it serves.")] = True,
    verbose: Annotated[bool, typer.Option("--verbose", help="Keep the log on screen.")] = False,
    as_json: AsJson = False,
    build: BuildFlags,
    flags: ServerFlags,
) -> None:
    """Upload a model as a new version, and follow its build."""
    from enginesmith.cli.progress import watch_build
    from enginesmith.cli.report import show_report
    from enginesmith.cli.server import Server, model_path
    from enginesmith.cli.terminal import err, say, show_json
    from enginesmith.core.labels import read_labels
    from enginesmith.core.options.build import parse_options, require_name, require_sample

    # The server would say all this too, but only after gigabytes had gone to it.
    fields = build.form_fields()
    require_sample(parse_options(fields), build.sample is not None)
    if name.strip():
        fields["name"] = require_name(name.strip())
    if build.labels:
        read_labels(build.labels)
    server = Server(flags)
    server.get("/builds", limit=1)

    weights = {path.name: path for path in (*_weights_beside(model), *(data or ()))}
    parts = [("file", model), ("sample", build.sample), ("labels", build.labels)]
    parts += (("data", path) for path in weights.values())
    key = {"Idempotency-Key": uuid.uuid4().hex}
    reply = _send(server, fields, [(part, path) for part, path in parts if path], key)
    title, build_id = f"{reply['name']} version {reply['version']}", reply["build"]["id"]
    if not wait:
        return show_json(reply) if as_json else say(f"Uploaded {title}. Its build is {build_id}.")

    say(f"Uploaded {title}. Its build is {build_id}.", console=err)
    try:
        watch_build(server, reply["build"], verbose)
        with err.status("Loading the engine"):
            # Under the same key, this waits for the first upload's engine to load.
            reply = server.call("POST", "/models", params={"wait": True}, headers=key)
    except KeyboardInterrupt:
        message = f"The build goes on. To stop it: enginesmith cancel {build_id}"
        raise Failure(Exit.INTERRUPTED, message, "interrupted", build=reply["build"]) from None
    except Failure as failure:
        if "build" not in failure.body:
            raise
        reply = failure.body

    outcome = reply["build"]
    if as_json:
        show_json(reply)
    else:
        ending = {"succeeded": "is built", "failed": "does not build", "cancelled": "was cancelled"}
        show_report(f"{title} {ending[outcome['state']]}", outcome)
    if "error" in reply:
        if not any(finding["severity"] == "error" for finding in outcome["findings"]):
            say(reply["error"], "red", err)
        raise typer.Exit(Exit.FAILED)
    if (entry := server.get(model_path(reply["name"])))["pinned"]:
        pin = f"It is not live, as version {entry['live_version']} is pinned."
        say(f"{pin} Undo that with: enginesmith rollback {entry['name']} --latest", "yellow", err)
    return None


def _send(
    server: Server, fields: dict[str, str], parts: list[tuple[str, Path]], key: dict[str, str]
) -> Document:
    from enginesmith.cli.progress import with_bar

    with ExitStack() as stack:
        files = [(part, (path.name, stack.enter_context(path.open("rb")))) for part, path in parts]
        form = server.http.build_request("POST", "/models", data=fields, files=files, headers=key)
        size = int(form.headers["content-length"])
        body = with_bar(f"Uploading {parts[0][1].name}", form.stream, size)  # type: ignore[arg-type]
        stack.enter_context(closing(body))
        return server.call("POST", "/models", content=body, headers=form.headers)


def _weights_beside(model: Path) -> list[Path]:
    """Whatever is wrong with the file, the server will say."""
    if not model.stat().st_size:
        return []
    with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if content.find(_LOCATION) < 0:  # Spares a parse that holds all the weights in memory.
            return []
    from onnx import ModelProto

    from enginesmith.doctor.graph.model_file import external_files, read_model
    from enginesmith.doctor.refusal import Refusal

    try:
        locations = external_files(read_model(model, ModelProto))
    except Refusal:
        return []
    return [path for location in locations if (path := model.parent / location).is_file()]
