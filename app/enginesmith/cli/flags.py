"""Options that several commands share, declared once as dataclasses."""

import functools
import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_type_hints

import typer

from enginesmith.cli.exits import Failure, as_failure, mistake
from enginesmith.core.errors import ServiceError

if TYPE_CHECKING:
    from enginesmith.core.options.build import BuildOptions

_BUILD, _SERVER = "Build options", "Server"


def _option(help: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=help, show_default=False, rich_help_panel=_BUILD, **more)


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


@dataclass(frozen=True)
class BuildFlags:
    backend: Annotated[str, _option("tensorrt, onnxruntime or auto.")] = ""
    precision: Annotated[
        str, _option("model (as exported), fp16, int8, or auto for the fastest.")
    ] = ""
    fp16: Annotated[bool, _option("The same as --precision fp16.", "--fp16")] = False
    int8: Annotated[bool, _option("The same as --precision int8.", "--int8")] = False
    profiles: Annotated[str, _option("Named profiles, as JSON or @FILE.")] = ""
    min_shapes: Annotated[
        str, _option("Like x:1x3x224x224,y:1x8.", "--min-shapes", "--minShapes")
    ] = ""
    opt_shapes: Annotated[
        str, _option("Alone, it fixes the shapes.", "--opt-shapes", "--optShapes", "--shapes")
    ] = ""
    max_shapes: Annotated[str, _option("As --min-shapes.", "--max-shapes", "--maxShapes")] = ""
    dims: Annotated[str, _option("Like batch=1:8:32,seq=1:128:512.")] = ""
    dynamic_batch: Annotated[bool, _option("Free a fixed batch size.", "--dynamic-batch")] = False
    batching: Annotated[str, _option("auto, or off to run each request alone.")] = ""
    pad: Annotated[str, _option("auto, off, or fills like input_ids:0,attention_mask:0.")] = ""
    state: Annotated[str, _option("Keep state between requests: INPUT=OUTPUT,...")] = ""
    image: Annotated[str, _option("Take pictures: imagenet, yolo, detr, JSON or @FILE.")] = ""
    task: Annotated[str, _option("embed, rerank or classify for text; detect for pictures.")] = ""
    boxes: Annotated[str, _option("For detect: yolo, yolov5, yolo_nms, detr or detr_sigmoid.")] = ""
    pooling: Annotated[str, _option("For embed: mean, cls or last.")] = ""
    normalize: Annotated[str, _option("For embed: false leaves vectors unscaled.")] = ""
    max_length: Annotated[str, _option("The most tokens of a text.")] = ""
    refit: Annotated[bool, _option("Let the weights be replaced later.", "--refit")] = False
    fallback: Annotated[bool, _option("Use ONNX Runtime if TensorRT refuses.", "--fallback")] = (
        False
    )
    tolerance: Annotated[str, _option("The error allowed, as a share of an output.")] = ""
    workspace_mb: Annotated[str, _option("The most GPU memory for the builder.")] = ""
    sample: Annotated[
        Path | None, _option("An .npz of real inputs.", exists=True, dir_okay=False)
    ] = None
    labels: Annotated[
        Path | None, _option("A class name on each line.", exists=True, dir_okay=False)
    ] = None
    tokenizer: Annotated[
        Path | None, _option("A tokenizer.json, for a task on text.", exists=True, dir_okay=False)
    ] = None

    def checked_options(self, is_upload: bool = True) -> "BuildOptions":
        """The server would say all this too, but only after gigabytes had gone to it."""
        from enginesmith.core.labels import read_labels
        from enginesmith.core.options.build import parse_options, require_files, require_task

        options = parse_options(self.form_fields())
        # A local build reports a missing sample as a finding.
        require_files(options, self.sample is not None or not is_upload, self.tokenizer is not None)
        require_task(options, self.tokenizer is not None)
        if self.labels:
            read_labels(self.labels)
        return options

    def form_fields(self) -> dict[str, str]:
        """The options that were given, as an upload spells them."""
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
    except UnicodeDecodeError:
        raise mistake(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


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
