"""`enginesmith check`: a build's diagnosis, with no server."""

from __future__ import annotations

import shutil
import sys
import tempfile
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from enginesmith.build.job import BuildResult
    from enginesmith.findings import Finding

_FAILED = 1
_WIDTH = 100


def _text(*names: str, help: str) -> Any:
    return typer.Option(*names, help=help, show_default=False)


def check(
    model: Annotated[
        Path,
        typer.Argument(exists=True, dir_okay=False, help="With any external weights beside it."),
    ],
    backend: Annotated[
        str, typer.Option(help="tensorrt, onnxruntime, or auto: TensorRT if it can build here.")
    ] = "auto",
    precision: Annotated[str, _text(help="model (as exported), fp16 or int8.")] = "",
    fp16: Annotated[bool, typer.Option("--fp16", help="The same as --precision fp16.")] = False,
    int8: Annotated[bool, typer.Option("--int8", help="The same as --precision int8.")] = False,
    profiles: Annotated[str, _text(help="Named profiles, as JSON.")] = "",
    min_shapes: Annotated[
        str, _text("--min-shapes", "--minShapes", help="Like input:1x3x224x224,mask:1x128.")
    ] = "",
    opt_shapes: Annotated[
        str, _text("--opt-shapes", "--optShapes", "--shapes", help="Alone, it fixes the shapes.")
    ] = "",
    max_shapes: Annotated[str, _text("--max-shapes", "--maxShapes", help="As --min-shapes.")] = "",
    dims: Annotated[str, _text(help="Like batch=1:8:32,seq=1:128:512.")] = "",
    dynamic_batch: Annotated[
        bool, typer.Option("--dynamic-batch", help="Free a fixed batch size.")
    ] = False,
    batching: Annotated[str, _text(help="auto, or off to skip the test of rows.")] = "",
    pad: Annotated[str, _text(help="Fills to prove, like input_ids:0,attention_mask:0.")] = "",
    tolerance: Annotated[str, _text(help="The error allowed, as a share of an output.")] = "",
    workspace_mb: Annotated[str, _text(help="The most GPU memory for the builder.")] = "",
    sample: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="An .npz of real inputs.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(dir_okay=False, help="Write the graph as compiled, repairs included."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Report as JSON.")] = False,
    verbose: Annotated[bool, typer.Option("--verbose", help="Show the build's log.")] = False,
) -> None:
    """Say whether a model builds, what was repaired, and how to fix the rest."""
    from enginesmith.errors import InvalidInput
    from enginesmith.options import parse_options
    from enginesmith.settings import SettingsError

    precisions = {precision.strip().lower(), "fp16" * fp16, "int8" * int8} - {""}
    if len(precisions) > 1:
        raise typer.BadParameter(f"Choose one precision, not {' and '.join(sorted(precisions))}.")
    if output and output.exists() and output.samefile(model):
        raise typer.BadParameter("--output would overwrite the model. Name another file.")
    if output and not output.absolute().parent.is_dir():
        raise typer.BadParameter(f"--output lies in {output.parent}, which is not a folder.")
    given = {
        "backend": backend,
        "precision": "".join(precisions),
        "profiles": profiles,
        "min_shapes": min_shapes,
        "opt_shapes": opt_shapes,
        "max_shapes": max_shapes,
        "dims": dims,
        "dynamic_batch": dynamic_batch,
        "batching": batching,
        "pad": pad,
        "tolerance": tolerance,
        "workspace_mb": workspace_mb,
    }
    with tempfile.TemporaryDirectory(prefix="enginesmith-check-") as folder:
        try:
            result = _build(model, sample, parse_options(given), Path(folder), verbose)
        except (InvalidInput, SettingsError) as error:
            raise typer.BadParameter(str(error)) from None
        if output and result.onnx:
            shutil.copyfile(result.onnx, output)
    written = output if result.onnx else None
    typer.echo(_as_json(result, written) if as_json else _as_text(model, result, written))
    if result.error:
        raise typer.Exit(_FAILED)


class _Log:
    def __init__(self, shown: bool) -> None:
        self._shown = shown

    def log(self, line: str) -> None:
        if self._shown:
            print(line, file=sys.stderr)

    def progress(self, phase: str, fraction: float) -> None:
        pass


def _build(model: Path, sample: Path | None, options: Any, folder: Path, log: bool) -> BuildResult:
    from dataclasses import replace

    from enginesmith.backends.interface import BackendConfig
    from enginesmith.backends.probe import probe_host
    from enginesmith.build.child import Limits, run_in_child
    from enginesmith.build.job import BuildJob
    from enginesmith.settings import load_settings

    settings = load_settings(data_dir=str(folder / "data"))
    runtimes = probe_host(settings).runtimes if options.backend != "onnxruntime" else []
    builders = [one for one in runtimes if one.target.backend == "tensorrt" and one.can_build]
    gpu = next((one.gpu for one in builders if one.can_run), None)
    if options.backend == "auto":
        options = replace(options, backend="tensorrt" if builders else "onnxruntime")
    (folder / "work").mkdir()
    config = BackendConfig.of(settings, gpu is not None)
    job = BuildJob(model.absolute(), options, folder / "work", config, sample and sample.absolute())
    return run_in_child(job, _Log(log), Limits.of(settings), gpu)


def _as_json(result: BuildResult, written: Path | None) -> str:
    import msgspec

    signature = result.signature
    stated = signature.stated_profiles() if signature else []
    report = {
        "state": "failed" if result.error else "succeeded",
        "error": result.error,
        "backend": result.target.backend if result.target else None,
        "runtime": result.target,
        "inputs": signature.inputs if signature else [],
        "outputs": signature.outputs if signature else [],
        "profiles": {profile.name: profile.inputs for profile in stated},
        "batchable": bool(signature and signature.batchable),
        "findings": result.findings,
        "verification": result.verification,
        "output": str(written) if written else None,
    }
    return msgspec.json.format(msgspec.json.encode(report)).decode()


def _as_text(model: Path, result: BuildResult, written: Path | None) -> str:
    outcome = "does not build" if result.error else "builds"
    if any(finding.repaired for finding in result.findings):
        outcome += ", after repairs,"
    lines = [f"{model.name} {outcome}" + (f" with {result.target}" if result.target else "")]
    if signature := result.signature:
        lines.append("")
        for side, specs in (("input", signature.inputs), ("output", signature.outputs)):
            lines += (f"  {side:7}  {s.name}  {s.datatype} {list(s.shape)}" for s in specs)
        for profile in signature.stated_profiles():
            lines += (f"  profile  {profile.name}  {n}  {r}" for n, r in profile.inputs.items())
        lines.append(f"  batched  {'yes' if signature.batchable else 'no'}")
    if (verification := result.verification) and verification.passed:
        lines.append(f"  verified, with a largest error of {verification.max_abs_error}")
    elif verification and verification.tolerance and verification.passed is None:
        lines.append("  not verified: this host has no GPU to run the engine")
    for finding in result.findings:
        lines += ("", *_finding_lines(finding))
    if written:
        lines += ("", f"Wrote the graph to {written}")
    # Names come from the file, and must not steer the terminal.
    return "\n".join("".join(c if c.isprintable() else " " for c in line) for line in lines)


def _finding_lines(finding: Finding) -> list[str]:
    lines = [f"{'repaired' if finding.repaired else finding.severity}: {finding.code}"]
    lines += textwrap.wrap(finding.message, _WIDTH, initial_indent="  ", subsequent_indent="  ")
    if finding.fix:
        lines.append(f"  Fix: {finding.fix}")  # On one line, to be pasted.
    lines += (f"  > {line}" for line in (finding.detail or "").splitlines())
    return lines
