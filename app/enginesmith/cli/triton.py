"""`enginesmith import`: uploads a Triton model repository."""

from __future__ import annotations

import importlib.util
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from enginesmith.cli.apply import DryRun
from enginesmith.cli.exits import mistake
from enginesmith.cli.flags import AsJson, ServerFlags, command

if TYPE_CHECKING:
    from enginesmith.cli.client import CommandClient
    from enginesmith.cli.deployment.plan import Step
    from enginesmith.cli.deployment.triton_repository import TritonModel

_PIPELINES_OFF = "An ensemble becomes a pipeline. Start the server with ENGINESMITH_PIPELINES=true."


@command
def import_repository(
    folder: Annotated[Path, typer.Argument(exists=True, file_okay=False, help="The repository.")],
    *,
    save_pipelines: Annotated[
        Path | None,
        typer.Option(file_okay=False, help="Also write each ensemble's Python to this folder."),
    ] = None,
    dry_run: DryRun = False,
    as_json: AsJson = False,
    flags: ServerFlags,
) -> None:
    """Upload the ONNX models and the ensembles of a Triton model repository."""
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
    from enginesmith.cli.deployment.triton_models import TritonModels

    client = CommandClient(flags)
    present = {model["name"]: model for model in client.models()}
    with tempfile.TemporaryDirectory(prefix="enginesmith-import-") as scratch:
        (code_folder := save_pipelines or Path(scratch)).mkdir(parents=True, exist_ok=True)
        models = TritonModels(folders[0].parent, code_folder)
        for one in folders:
            models.read(one.name)
        steps: list[Step] = []
        for name, model in models.found.items():
            failed = {step.model for step in steps if step.error}
            steps += _steps(client, name, model, present.get(name), failed)
        carry_out(steps, dry_run, as_json)


def _steps(
    client: CommandClient,
    name: str,
    model: TritonModel | Exception,
    present: Mapping[str, Any] | None,
    failed: set[str],
) -> Iterator[Step]:
    from enginesmith.cli.deployment.plan import Step, upload_step
    from enginesmith.cli.deployment.triton_repository import NotServed

    if isinstance(model, NotServed):
        yield Step(name, "skip", str(model))
        return
    if isinstance(model, Exception):
        yield Step(name, "read", "", error=str(model))
        return
    if model.is_ensemble and not client.system()["pipelines"]:
        yield Step(name, "skip", _PIPELINES_OFF)
        return
    # The server's version of that number would be another model than the repository's.
    if lacking := failed & {used for one in model.versions.values() for used in one.uses}:
        yield Step(name, "upload", "", error=f"Skipped, as it uses '{min(lacking)}', which failed.")
        return
    there = {one["version"]: one for one in present["versions"]} if present else {}
    for number, declared in model.versions.items():
        if number not in there and number < (highest := max(there, default=0)):
            problem = f"The server has version {highest}, so it cannot take version {number}."
            yield Step(name, "upload", "", error=f"{problem} Give its folder a higher number.")
        elif number not in there:
            uses = ",".join(f"{used}:{version}" for used, version in declared.uses.items())
            options = " ".join(
                f"{key}={value:.48}{'...' * (len(value) > 48)}"
                for key, value in (declared.fields | ({"uses": uses} if uses else {})).items()
            )
            yield upload_step(client, name, declared, f"version {number} {options}".strip())
        elif parts := declared.differences(there[number]):
            problem = f"The server's version {number} differs: {', '.join(parts)}."
            yield Step(name, "keep", "", error=f"{problem} Give its folder a higher number.")
        else:
            yield Step(name, "keep", f"version {number} is the same")
    yield from (Step(name, "omit", note) for note in model.notes)
