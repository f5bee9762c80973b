"""`enginesmith infer`."""

import functools
import io
import json
import os
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from enginesmith.cli.exits import mistake
from enginesmith.cli.flags import AsJson, ServerFlags, command, read_text

_INPUTS = "NAME=FILE or NAME=JSON; a picture or .npy alone; or an .npz or .json of all inputs."
_SHOWN_VALUES = 64


@command
def infer(
    model: Annotated[str, typer.Argument(help="NAME, or NAME:VERSION.", show_default=False)],
    inputs: Annotated[list[str], typer.Argument(help=_INPUTS, show_default=False)],
    *,
    top_k: Annotated[int | None, typer.Option(min=1, help="Answer with the best classes.")] = None,
    softmax: Annotated[bool, typer.Option("--softmax", help="Their scores as shares.")] = False,
    profile: Annotated[str | None, typer.Option(help="The profile to run on.")] = None,
    outputs: Annotated[str | None, typer.Option(help="Only these, comma separated.")] = None,
    timeout_ms: Annotated[float | None, typer.Option(help="The deadline.")] = None,
    priority: Annotated[int | None, typer.Option(help="1 is the most urgent.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", dir_okay=False, help="Save them as an .npz.")
    ] = None,
    as_json: AsJson = False,
    flags: ServerFlags,
) -> None:
    """Run a model on pictures, NumPy files or JSON values."""
    from enginesmith.cli.server import Server, model_path, serving_build, split_version
    from enginesmith.cli.terminal import say, show_json

    if output and top_k:
        raise mistake("--output saves whole tensors. Drop it, or --top-k.")
    server, (name, version) = Server(flags), split_version(model)

    @functools.cache
    def only_input() -> str:
        tensors = serving_build(server.get(model_path(name)), version)["inputs"]
        tensors = [one for one in tensors if not one.get("optional")] or tensors
        images = [one for one in tensors if one["datatype"] == "UINT8" and len(one["shape"]) == 4]
        if len(likely := images or tensors) > 1:
            raise mistake(f"Name each input: {' '.join(one['name'] + '=FILE' for one in tensors)}")
        return str(likely[0]["name"]) if likely else "input"  # The server says why it has none.

    given = [item for argument in inputs for item in _read(argument, only_input)]
    options = {"model": name, "version": version, "profile": profile, "outputs": outputs}
    options |= {"top_k": top_k, "score": "softmax" if softmax else None, "priority": priority}
    request = _request(options | {"timeout_ms": timeout_ms}, given)
    if output is None:
        reply = server.call("POST", "/infer", **request)
        files = [source for _, value, source in given if isinstance(value, bytes)]
        return show_json(reply) if as_json else _show(reply, files)
    with server.stream("POST", "/infer", headers={"Accept": "application/x-npz"}, **request) as npz:
        size = output.write_bytes(npz.read())
    return show_json({"path": str(output), "bytes": size}) if as_json else say(f"Saved {output}.")


def _read(argument: str, only_input: Callable[[], str]) -> Iterator[tuple[str, Any, str]]:
    """Each input's name, its JSON value or the bytes of its file, and where that came from."""
    name, equals, source = argument.partition("=")
    if not equals or _is_file(argument):
        name, source = "", argument
    path = Path(os.path.expanduser(source.removeprefix("@")))
    value: Any
    if not _is_file(source):
        value = _parse_json(source, f"'{source[:80]}' is neither a file nor JSON")
    elif path.suffix.lower() == ".json":
        value = _parse_json(read_text(path), f"{path} is not JSON")
    elif path.suffix.lower() == ".npz":
        value = _unpacked(path)
    else:
        value = path.read_bytes()
    if isinstance(value, dict) and not name and not {"shape", "data"} <= value.keys():
        yield from ((key, item, path.name) for key, item in value.items())
        return
    if isinstance(value, dict) and path.suffix.lower() == ".npz":
        raise mistake(f"{path} names its own inputs. Give it without '{name}='.")
    yield name or only_input(), value, path.name


def _is_file(text: str) -> bool:
    # Unlike Path.exists, this takes a text of any length.
    return text.startswith("@") or os.path.exists(os.path.expanduser(text))


def _parse_json(text: str, problem: str) -> Any:
    try:
        return json.loads(text, parse_constant=str)  # The service spells NaN as a string.
    except (ValueError, RecursionError) as error:
        raise mistake(f"{problem} ({error}).") from None


def _unpacked(path: Path) -> dict[str, bytes]:
    try:
        with zipfile.ZipFile(path) as archive:
            return {name.removesuffix(".npy"): archive.read(name) for name in archive.namelist()}
    except zipfile.BadZipFile:
        raise mistake(f"{path} is not an .npz file. Save it with numpy.savez.") from None


def _request(options: Mapping[str, Any], given: list[tuple[str, Any, str]]) -> dict[str, Any]:
    stated = {name: value for name, value in options.items() if value is not None}
    if any(isinstance(value, bytes) for _, value, _ in given):
        files = [(name, ("input", _as_file(name, value))) for name, value, _ in given]
        return {"data": stated, "files": files}
    values = {name: value for name, value, _ in given}
    if len(values) < len(given):
        raise mistake("An input is given twice. Stack its rows in one list.")
    if "outputs" in stated:
        stated["outputs"] = [name.strip() for name in stated["outputs"].split(",")]
    return {"content": json.dumps(stated | {"inputs": values})}


def _as_file(name: str, value: Any) -> bytes:
    if isinstance(value, bytes):
        return value
    import numpy as np

    stream = io.BytesIO()
    try:
        np.save(stream, np.array(value), allow_pickle=False)
    except ValueError:
        raise mistake(f"Beside files, input '{name}' must be a regular list of values.") from None
    return stream.getvalue()


def _show(reply: Mapping[str, Any], files: list[str]) -> None:
    import numpy as np

    from enginesmith.cli.report import describe_tensor
    from enginesmith.cli.terminal import err, say, show_table
    from enginesmith.core.tensors import DTYPES

    for name, tensor in reply["outputs"].items():
        say(describe_tensor({"name": name, **tensor}), "bold")
        if "classes" in tensor:
            lists = list(_class_lists(tensor["classes"], ()))
            titles = files if len(files) == len(lists) else [title for title, _ in lists]
            rows = [
                ("" if rank else title, one["index"], f"{float(one['score']):.4g}", one["label"])
                for title, (_, classes) in zip(titles, lists, strict=True)
                for rank, one in enumerate(classes)
            ]
            score = "SHARE" if tensor["score"] == "softmax" else "SCORE"
            show_table(("ROW", "INDEX", score, "LABEL"), rows)
        else:
            dtype = DTYPES["FP32" if tensor["datatype"] == "BF16" else tensor["datatype"]]
            array = np.array(tensor["data"], dtype)
            for line in np.array2string(array, precision=5, threshold=_SHOWN_VALUES).splitlines():
                say(line)
    timing = reply["timing"]
    say(
        f"{reply['model']}:{reply['version']} on {reply['backend']}, profile {reply['profile']}: "
        f"{timing['queue_ms']:g} ms queued, {timing['compute_ms']:g} ms computing",
        "dim",
        err,
    )


def _class_lists(nested: list[Any], place: tuple[int, ...]) -> Iterator[tuple[str, list[Any]]]:
    if nested and isinstance(nested[0], list):
        for index, inner in enumerate(nested):
            yield from _class_lists(inner, (*place, index))
    else:
        yield ",".join(map(str, place)), nested
