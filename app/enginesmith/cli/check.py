"""`enginesmith check`: a build's diagnosis, with no server."""

from __future__ import annotations

import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from enginesmith.cli.exits import Exit, mistake
from enginesmith.cli.flags import AsJson, BuildFlags, ServerFlags, command
from enginesmith.cli.published import ExportFlags, ModelArgument, OnnxChoice, Source, open_source
from enginesmith.core.names import is_pipeline_file
from enginesmith.options.parsing import refuse_for_pipeline
from enginesmith.options.version import parse_uses

if TYPE_CHECKING:
    from enginesmith.builder.job import BuildResult

_NO_REPRODUCER = "There is no reproducer, as no compile or engine was seen to fail twice."


@command
def check(
    model: ModelArgument,
    *,
    onnx: OnnxChoice = "",
    uses: Annotated[
        str, typer.Option(help="A pipeline's models. Its examples call them on the server.")
    ] = "",
    data: Annotated[
        list[Path] | None, typer.Option(exists=True, dir_okay=False, help="A pipeline's files.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(dir_okay=False, help="Write the graph as compiled, repairs included."),
    ] = None,
    reduce: Annotated[
        bool,
        typer.Option(
            "--reduce",
            help="If it fails, write the smallest model that still does, with its inputs, to "
            "--output or NAME-reproducer.zip.",
        ),
    ] = False,
    verbose: Annotated[bool, typer.Option("--verbose", help="Show the build's log.")] = False,
    as_json: AsJson = False,
    export_flags: ExportFlags,
    build: BuildFlags,
    flags: ServerFlags,
) -> None:
    """Say whether a model builds, what was repaired, and how to fix the rest."""
    from enginesmith.cli.report import show_report
    from enginesmith.cli.terminal import say, show_json
    from enginesmith.system.settings import SettingsError

    if output and not output.absolute().parent.is_dir():
        raise mistake(f"--output lies in {output.parent}, which is not a folder.")
    with (
        open_source(model, onnx, build, export_flags) as source,
        tempfile.TemporaryDirectory(prefix="enginesmith-check-") as folder,
    ):
        if output and output.exists() and output.samefile(source.model):
            raise mistake("--output would overwrite the model. Name another file.")
        try:
            if is_pipeline_file(source.model.name):
                if output or reduce:
                    raise mistake("--output and --reduce only serve an ONNX model.")
                result = _try_pipeline(source, uses, data or [], flags, Path(folder), verbose)
            elif uses or data:
                raise mistake("--uses and --data only serve a pipeline, which is a .py file.")
            else:
                result = _build(source.model, source.build, Path(folder), verbose, reduce)
        except SettingsError as error:
            raise mistake(str(error)) from None
        if output and result.onnx:
            shutil.copyfile(result.onnx, output)
        reproducer = None
        if reduce and result.reproducer:
            usual = Path(f"{source.name or source.model.stem}-reproducer.zip")
            reproducer = output if output and not result.onnx else usual
            try:
                shutil.copyfile(result.reproducer, reproducer)
            except OSError as error:
                raise mistake(f"Cannot write {reproducer}: {error.strerror}.") from None
    report = _report(result, output if result.onnx else None)
    report["reproducer"] = reproducer and str(reproducer)
    if as_json:
        show_json(report)
    else:
        show_report(
            f"{source.name or source.model.name} {'does not build' if result.error else 'builds'}",
            report,
        )
        if report["output"]:
            say("")
            say(f"Wrote the graph to {output}")
        if reduce:
            say("")
            say(f"Wrote the reproducer to {reproducer}" if reproducer else _NO_REPRODUCER)
    if result.error:
        raise typer.Exit(Exit.FAILED)


class _Log:
    def __init__(self, shown: bool) -> None:
        self._shown = shown

    def log(self, line: str) -> None:
        from enginesmith.cli.terminal import err, say

        for part in line.splitlines() if self._shown else ():
            say(part, console=err)

    def progress(self, phase: str, fraction: float) -> None:
        pass


def _build(model: Path, flags: BuildFlags, folder: Path, log: bool, reduce: bool) -> BuildResult:
    from dataclasses import replace

    from enginesmith.backends.interface import BackendConfig
    from enginesmith.backends.probe import probe_host
    from enginesmith.builder.job import BuildJob
    from enginesmith.builder.worker.build_process import Limits
    from enginesmith.builder.worker.children import run_job
    from enginesmith.system.settings import load_settings

    options = flags.checked_options(is_upload=False)
    files = (flags.sample, flags.labels, flags.tokenizer)
    sample, labels, tokenizer = (path and path.absolute() for path in files)
    settings = load_settings(data_dir=str(folder / "data"))
    runtimes = (
        probe_host(settings).runtimes
        if options.backend != "onnxruntime" or options.fallback
        else []
    )
    builders = [one for one in runtimes if one.target.backend == "tensorrt" and one.can_build]
    gpu = next((one.gpu for one in builders if one.can_run), None)
    if options.backend == "auto":
        options = replace(options, backend="tensorrt" if builders else "onnxruntime")
    (folder / "work").mkdir()
    config = BackendConfig.of(settings, gpu is not None)
    job = BuildJob(
        _without_links(model.absolute(), folder / "upload"),
        options,
        folder / "work",
        config,
        sample,
        labels=labels,
        tokenizer=tokenizer,
        examples=flags.examples and _examples_file(flags.examples, model, folder),
        wants_reproducer=reduce,
    )
    return run_job(job, _Log(log), Limits.of(settings), gpu)


def _try_pipeline(
    source: Source, uses: str, data: list[Path], server: ServerFlags, folder: Path, log: bool
) -> BuildResult:
    from enginesmith.cli.check_pipeline import check_pipeline
    from enginesmith.cli.client import CommandClient

    code, flags, client = source.model, source.build, CommandClient(server)
    refuse_for_pipeline(options := flags.checked_options(), flags.form_files())
    examples = flags.examples and _examples_file(flags.examples, code, folder)
    used = parse_uses(uses)
    return check_pipeline(code, data, used, options, examples, client, folder, _Log(log))


def _examples_file(source: Path, model: Path, folder: Path) -> Path:
    from enginesmith.client.examples import examples_json
    from enginesmith.examples.file import check_examples

    (path := folder / "examples.json").write_bytes(examples_json(source, model))
    check_examples(path)
    return path


def _without_links(model: Path, folder: Path) -> Path:
    """Copies the model and its weights if any weight is a link.

    ONNX refuses weights behind a link, which is how Hugging Face's cache holds every file.
    """
    from enginesmith.client.uploads import weights_beside

    weights = weights_beside(model)
    inside = [path for path in weights if ".." not in path.parts and model.parent in path.parents]
    if not any(path.is_symlink() for path in inside):
        return model
    for path in (model, *inside):
        copy = folder / path.relative_to(model.parent)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
    return folder / model.name


def _report(result: BuildResult, written: Path | None) -> Any:
    """Describes the result with the fields that the service gives a build."""
    import msgspec

    from enginesmith.api.routes.engine_schemas import report_on

    report = {
        "state": "failed" if result.error else "succeeded",
        "backend": result.target.backend if result.target else None,
        **report_on(result),
        "output": str(written) if written else None,
    }
    return msgspec.json.decode(msgspec.json.encode(report))
