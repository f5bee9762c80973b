"""The `enginesmith` command. Each command imports what is heavy only when it runs."""

from typing import Annotated

import typer

from enginesmith import __version__
from enginesmith.cli import (
    apply,
    bench,
    builds,
    check,
    compare,
    infer,
    keys,
    models,
    releases,
    rollback,
    selftest,
    service,
    triton,
    upload,
)

app = typer.Typer(
    help="Upload an ONNX model, get a fast, verified TensorRT endpoint.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (service.serve, service.worker, service.migrate, service.adopt_store):
    app.command(rich_help_panel="Run the service")(command)
for remote in (
    upload.upload,
    infer.infer,
    models.models,
    builds.builds,
    builds.logs,
    builds.cancel,
    builds.download,
    rollback.rollback,
    models.delete,
):
    app.command(rich_help_panel="Use a server")(remote)
for step in (
    apply.apply,
    compare.compare,
    bench.bench,
    releases.shadow,
    releases.canary,
    releases.promote,
):
    app.command(rich_help_panel="Release a version")(step)
app.command("import", rich_help_panel="Use a server")(triton.import_repository)
for managing in (keys.keys, keys.add_key, keys.revoke_key, keys.events):
    app.command(rich_help_panel="Keys")(managing)
for offline in (check.check, selftest.selftest):
    app.command(rich_help_panel="Work offline")(offline)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"enginesmith {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


def main() -> None:
    app(prog_name="enginesmith")
