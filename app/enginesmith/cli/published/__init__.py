"""A model as it is published, in a folder or on the Hugging Face Hub, with its own settings."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import unquote

import typer

from enginesmith.cli.exits import mistake
from enginesmith.cli.flags import BuildFlags

ModelArgument = Annotated[
    str,
    typer.Argument(help="An ONNX file, a pipeline's .py, a model's folder, or hf:REPO[@REVISION]."),
]
OnnxChoice = Annotated[
    str, typer.Option("--onnx", help="Which file of a folder or repository.", show_default=False)
]

# Besides hf:REPO, people write hf://REPO, or paste the address of a model, its folder or its file.
_SITE = r"(https?://)?(www\.)?(huggingface|hf)\.co/"
_WITHIN = r"/(tree|blob|resolve)/(?P<revision>[^/?#]+)(/(?P<path>.*?))?"
_ON_HUB = re.compile(
    rf"(hf:\s*(//|{_SITE})?|{_SITE})(?P<reference>.*?)({_WITHIN})?/?([?#].*)?", re.I
)


def _export_flag(*names: str, help: str) -> Any:
    panel = "Export (for a folder or a repository)"
    return typer.Option(*names, help=help, show_default=False, rich_help_panel=panel)


@dataclass(frozen=True)
class ExportFlags:
    export: Annotated[
        bool, _export_flag("--export", help="Export the weights, even if there is an ONNX file.")
    ] = False
    tower: Annotated[
        str, _export_flag(help="Which half of a model such as CLIP: text or image.")
    ] = ""
    trust_remote_code: Annotated[
        bool, _export_flag("--trust-remote-code", help="Run the model's own Python files.")
    ] = False
    trust_pickle: Annotated[
        bool, _export_flag("--trust-pickle", help="Load a pytorch_model.bin.")
    ] = False


_NO_EXPORT_FLAGS = ExportFlags()


@dataclass(frozen=True)
class Source:
    model: Path
    build: BuildFlags
    # The folder's or the repository's. Empty for a file.
    name: str = ""


@contextmanager
def open_source(
    argument: str, onnx: str, build: BuildFlags, export: ExportFlags = _NO_EXPORT_FLAGS
) -> Iterator[Source]:
    """Finds the model that an argument names.

    A file is taken as it is. A folder's or a repository's settings fill the flags left open.
    """
    path, hub = Path(os.path.expanduser(argument)), _ON_HUB.fullmatch(argument.strip())
    if path.exists() and not path.is_dir():
        if onnx:
            raise mistake("--onnx chooses a file in a folder or a repository. Drop it.")
        if export.export or export.tower:
            raise mistake("--export and --tower take a model's folder or repository, not a file.")
        yield Source(path, build)
        return
    if not path.is_dir() and not hub:
        hint = f" For a model on the Hugging Face Hub, write hf:{argument}"
        is_like_repository = re.fullmatch(r"\w[\w.-]*/[\w.-]+", argument) and path.suffix != ".onnx"
        raise mistake(f"{argument} does not exist.{hint if is_like_repository else ''}")

    from enginesmith.cli.published.files import in_folder, on_hub
    from enginesmith.cli.published.settings import SettingsReader
    from enginesmith.cli.terminal import err, show_table

    if hub and not path.is_dir():
        revision = f"@{unquote(hub['revision'])}" if hub["revision"] else ""
        files, onnx = on_hub(hub["reference"] + revision), onnx or unquote(hub["path"] or "")
    else:
        files = in_folder(path)
    with tempfile.TemporaryDirectory(prefix="enginesmith-") as folder:
        model, choices = SettingsReader(files, build, export, Path(folder)).read(onnx.strip())
        rows = [(choice.option, choice.shown, choice.origin) for choice in choices]
        show_table(("SETTING", "CHOSEN", "FROM"), rows, err)
        values: dict[str, Any] = {one.option: one.value for one in choices if one.value}
        # Two towers under one name would be versions of each other.
        name = "-".join(filter(None, (files.name, export.tower.strip().lower())))
        yield Source(model, replace(build, **values), name)
