"""`enginesmith import`: uploads a Triton model repository."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from enginesmith.cli.apply import DryRun
from enginesmith.cli.exits import Failure, mistake
from enginesmith.cli.flags import AsJson, ServerFlags, command
from enginesmith.core.errors import ServiceError

if TYPE_CHECKING:
    from enginesmith.cli.client import CommandClient
    from enginesmith.cli.deployment.plan import Step


@command
def import_repository(
    folder: Annotated[Path, typer.Argument(exists=True, file_okay=False, help="The repository.")],
    *,
    dry_run: DryRun = False,
    as_json: AsJson = False,
    flags: ServerFlags,
) -> None:
    """Upload the ONNX models of a Triton model repository, with their settings."""
    from enginesmith.cli.client import CommandClient
    from enginesmith.cli.deployment.plan import carry_out

    if not all(map(importlib.util.find_spec, ("grpc", "tritonclient"))):
        raise mistake(
            "Reading config.pbtxt needs the extra 'grpc': pip install 'enginesmith[grpc]'"
        )
    folders = sorted(one for one in folder.iterdir() if one.is_dir() and one.name[0] != ".")
    if (folder / "config.pbtxt").exists() or (folders and all(f.name.isdigit() for f in folders)):
        folders = [folder.resolve()]
    if not folders:
        raise mistake(f"{folder} holds no model. Each has a folder, like NAME/1/model.onnx.")
    client = CommandClient(flags)
    present = {model["name"]: model for model in client.models()}
    steps = [step for one in folders for step in _steps(client, one, present.get(one.name))]
    carry_out(steps, dry_run, as_json)


def _steps(
    client: CommandClient, folder: Path, present: Mapping[str, Any] | None
) -> Iterator[Step]:
    from enginesmith.cli.deployment.plan import Step, upload_step
    from enginesmith.cli.deployment.triton_repository import NotServed, read_triton_model
    from enginesmith.doctor.refusal import Refusal

    name = folder.name
    try:
        model = read_triton_model(folder)
    except NotServed as advice:
        yield Step(name, "skip", str(advice))
        return
    except (Failure, ServiceError, Refusal, OSError) as error:
        yield Step(name, "read", "", error=str(error))
        return
    there = {one["version"]: one for one in present["versions"]} if present else {}
    for number, declared in model.versions.items():
        if number not in there and number < (highest := max(there, default=0)):
            problem = f"The server has version {highest}, so it cannot take version {number}."
            yield Step(name, "upload", "", error=f"{problem} Give its folder a higher number.")
        elif number not in there:
            options = " ".join(
                f"{key}={value:.48}{'...' * (len(value) > 48)}"
                for key, value in declared.fields.items()
            )
            yield upload_step(client, name, declared, f"version {number} {options}".strip())
        elif parts := declared.differences(there[number]):
            problem = f"The server's version {number} differs: {', '.join(parts)}."
            yield Step(name, "keep", "", error=f"{problem} Give its folder a higher number.")
        else:
            yield Step(name, "keep", f"version {number} is the same")
    yield from (Step(name, "omit", note) for note in model.notes)
