"""Options that several commands share, declared once as dataclasses."""

import functools
import inspect
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, is_dataclass, make_dataclass
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import typer

from enginesmith.cli.exits import Failure, as_failure, mistake, not_utf8
from enginesmith.core.errors import ServiceError
from enginesmith.core.options.declaration import Option
from enginesmith.options.build import BUILD_OPTIONS, FILE_OPTIONS, BuildOptions
from enginesmith.options.parsing import parse_options, refuse_unused_files, require_files
from enginesmith.options.version import STAGE, VERSION_OPTIONS

_BUILD, _SERVER = "Build options (@FILE reads a value from a file)", "Server"

AsJson = Annotated[bool, typer.Option("--json", help="Print the result, or the error, as JSON.")]


@dataclass(frozen=True)
class ServerFlags:
    url: Annotated[
        str, typer.Option(envvar="ENGINESMITH_URL", help="Its address.", rich_help_panel=_SERVER)
    ] = "http://127.0.0.1:8000"
    key: Annotated[
        str,
        typer.Option(
            envvar="ENGINESMITH_KEY", help="Its key.", show_default=False, rich_help_panel=_SERVER
        ),
    ] = ""
    cacert: Annotated[
        str,
        typer.Option(
            envvar="ENGINESMITH_CACERT",
            help="A PEM file with the private CA that signed its certificate.",
            show_default=False,
            rich_help_panel=_SERVER,
        ),
    ] = ""


def _flags_of(options: Iterable[Option], panel: str | None) -> Any:
    """Makes a dataclass with a flag for each option. Values stay text, for the option to read."""
    return make_dataclass("Flags", [_flag(option, panel) for option in options], frozen=True)


def _flag(option: Option, panel: str | None) -> tuple[str, Any, object]:
    words = ("true", "false") if option.type is bool and not option.is_switch else option.choices
    choices = f" One of: {', '.join(words)}." if words else ""
    flag = functools.partial(
        typer.Option,
        option.flag,
        *option.aliases,
        help=option.description + choices,
        show_default=False,
        rich_help_panel=panel,
    )
    if option.name == "examples":
        more = " Or only requests: a text on each line of a file, or a folder of pictures."
        source = flag(exists=True, help=option.description + more)
        return option.name, Annotated[Path | None, source], None
    if option.is_file:
        return option.name, Annotated[Path | None, flag(exists=True, dir_okay=False)], None
    if option.is_switch:
        return option.name, Annotated[bool, flag()], False
    return option.name, Annotated[str, flag()], ""


def _precision_flag(word: str) -> Any:
    return typer.Option(f"--{word}", help=f"Short for --precision {word}.", rich_help_panel=_BUILD)


# Tags have a flag of their own, which may be repeated.
VersionFlags = _flags_of((STAGE, *(o for o in VERSION_OPTIONS.values() if o.name != "tags")), None)


@dataclass(frozen=True)
class BuildFlags(_flags_of((BUILD_OPTIONS | FILE_OPTIONS).values(), _BUILD)):  # type: ignore[misc]
    fp16: Annotated[bool, _precision_flag("fp16")] = False
    int8: Annotated[bool, _precision_flag("int8")] = False

    def checked_options(self, is_upload: bool = True) -> BuildOptions:
        """Checks the options as the server would, but before gigabytes have gone to it."""
        from enginesmith.core.labels import read_labels

        options, files = parse_options(self.form_fields()), self.form_files()
        # A local build reports a missing sample as a finding.
        require_files(options, files if is_upload else {*files, "sample"})
        refuse_unused_files(options, files)
        if self.labels:
            read_labels(self.labels)
        return options

    def form_fields(self) -> dict[str, str]:
        """Gives the options that were stated, as an upload spells them."""
        given = {name: value for name, value in vars(self).items() if value}
        precisions = {name for name in ("fp16", "int8") if given.pop(name, None)}
        precisions |= {self.precision.strip().lower()} - {""}
        if len(precisions) > 1:
            raise mistake(f"Choose one precision, not {' and '.join(sorted(precisions))}.")
        if precisions:
            given["precision"] = precisions.pop()
        texts = {name: str(value) for name, value in given.items() if not isinstance(value, Path)}
        return {name: _text_or_file(text) for name, text in texts.items()}

    def form_files(self) -> dict[str, Path]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Path)}


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise not_utf8(error, path) from None


def _text_or_file(text: str) -> str:
    is_file = text.startswith("@") or text.lower().endswith(".json")
    return read_text(Path(os.path.expanduser(text.removeprefix("@")))) if is_file else text


def command(function: Callable[..., None]) -> Callable[..., None]:
    """Spreads each dataclass parameter into options, and ends a failure with one line."""
    hints = get_type_hints(function, include_extras=True)
    groups = {name: kind for name, kind in hints.items() if is_dataclass(kind)}
    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(function).parameters.items():
        if name in groups:
            parameters += inspect.signature(hints[name]).parameters.values()
        else:
            parameters.append(parameter.replace(annotation=hints[name]))

    @functools.wraps(function)
    def run(**values: Any) -> None:
        for name, kind in groups.items():
            values[name] = hints[name](**{f.name: values.pop(f.name) for f in fields(kind)})
        try:
            return function(**values)
        except Failure as error:
            failure = error
        except ServiceError as error:
            failure = as_failure(error)
        except BrokenPipeError:
            raise  # As after `| head`, which Typer ends quietly.
        except OSError as error:
            failure = mistake(f"{error.filename or 'A file'}: {error.strerror or error}.")
        from enginesmith.cli.terminal import show_failure

        show_failure(failure, values["as_json"])
        raise typer.Exit(failure.status)

    keywords = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    run.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in keywords}
    return run
