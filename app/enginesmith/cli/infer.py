"""`enginesmith infer`."""

import io
import json
import os
import re
import sys
import zipfile
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import typer

from enginesmith.cli.exits import mistake
from enginesmith.cli.flags import AsJson, ServerFlags, command, read_text
from enginesmith.core.errors import TooLarge

_INPUTS = (
    "NAME=FILE or NAME=JSON; a text, picture or .npy alone; an .npz or .json of all; or a file of "
    "texts or a folder of pictures, of any size."
)
# Larger inputs are not even tried as one request, which holds them in memory.
_MOST_TEXT_BYTES = 32 * 2**20
_MOST_PICTURE_BYTES = 256 * 2**20
# Begins with a letter, and is neither JSON nor like a file's name.
_WORDS = re.compile(r"(?!(true|false|null|NaN|Infinity)$)(?!\S*\.\w{2,4}$)[^\W\d_].*", re.DOTALL)


@command
def infer(
    model: Annotated[str, typer.Argument(help="NAME, or NAME:VERSION.", show_default=False)],
    inputs: Annotated[list[str], typer.Argument(help=_INPUTS, show_default=False)],
    *,
    top_k: Annotated[int | None, typer.Option(min=1, help="Answer with the best classes.")] = None,
    softmax: Annotated[bool, typer.Option("--softmax", help="Their scores as shares.")] = False,
    query: Annotated[str | None, typer.Option(help="For a reranker, to rank the texts by.")] = None,
    prompt_name: Annotated[
        str | None, typer.Option(help="Which of the model's prompts goes before each text.")
    ] = None,
    threshold: Annotated[float | None, typer.Option(help="A detection's least score.")] = None,
    iou: Annotated[float | None, typer.Option(help="The overlap that drops a lesser box.")] = None,
    draw: Annotated[
        Path | None, typer.Option(file_okay=False, help="A folder for the pictures, with boxes.")
    ] = None,
    profile: Annotated[str | None, typer.Option(help="The profile to run on.")] = None,
    build: Annotated[
        str | None, typer.Option(help="The build to run on, such as a staged one.")
    ] = None,
    outputs: Annotated[str | None, typer.Option(help="Only these, comma separated.")] = None,
    timeout_ms: Annotated[float | None, typer.Option(help="The deadline.")] = None,
    priority: Annotated[int | None, typer.Option(help="1 is the most urgent.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", dir_okay=False, help="Save as .npz or .jsonl.")
    ] = None,
    concurrency: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=64,
            help="How many requests a job sends at once.",
            show_default="4, or 16 to a GPU",
        ),
    ] = None,
    as_json: AsJson = False,
    flags: ServerFlags,
) -> None:
    """Run a model on texts, pictures, NumPy files or JSON values."""
    from enginesmith.cli.answers import draw_boxes, show_reply, show_result
    from enginesmith.cli.bulk import Job, takes_lines
    from enginesmith.cli.bulk.rows import find_pictures
    from enginesmith.cli.client import CommandClient, model_path, serving_build, split_version
    from enginesmith.cli.terminal import show_json
    from enginesmith.cli.texts import (
        read_texts,
        show_answer,
        show_entities,
        show_similarity,
        text_input,
    )

    if output and output.suffix.lower() not in ("", ".npz") and not takes_lines(output):
        raise mistake(f"--output saves an .npz or a .jsonl file, and {output.name} is neither.")
    if output and top_k and not takes_lines(output):
        raise mistake("An .npz holds whole tensors. Drop --top-k, or save a .jsonl file.")
    client, (name, version) = CommandClient(flags), split_version(model)

    found = client.get(model_path(name))
    serving = client.find_build_of(found, build) if build else serving_build(found, version)
    pipeline = serving.get("pipeline")

    def only_input() -> str:
        tensors = serving["inputs"]
        tensors = [one for one in tensors if not one.get("optional")] or tensors
        images = [one for one in tensors if one["datatype"] == "UINT8" and len(one["shape"]) == 4]
        if len(likely := images or tensors) > 1:
            raise mistake(f"Name each input: {' '.join(one['name'] + '=FILE' for one in tensors)}")
        if pipeline and not likely:
            raise mistake("Name each input, as NAME=FILE or NAME=VALUE.")
        return str(likely[0]["name"]) if likely else "input"  # The server says why it has none.

    text = serving.get("text") if _are_texts(inputs, serving["inputs"]) else None
    if query is not None and not text:
        raise mistake("--query serves a model that reranks texts.")
    if draw and (output or not serving.get("detector")):
        raise mistake("--draw needs a model with task=detect, and no --output.")
    options: dict[str, Any] = {"model": name, "version": version, "profile": profile}
    options |= {"top_k": top_k, "score": "softmax" if softmax else None, "priority": priority}
    options |= {"timeout_ms": timeout_ms, "threshold": threshold, "iou": iou}
    options |= {"outputs": outputs, "prompt_name": prompt_name, "build": build and serving["id"]}
    # A request uses one API process, and it takes several of those to keep a GPU busy.
    concurrency = concurrency or (16 if serving["device"] == "gpu" else 4)
    job = Job(client, serving, _stated(options), output, concurrency)
    unread = text_input(read_texts(inputs), query, text) if text else iter(())
    texts, are_all_texts = _first_texts(unread)
    pictures = [] if text else _picture_paths(inputs, serving)

    def run_job() -> None:
        if draw:
            raise mistake("--draw takes the picture files of one request. Name fewer, or drop it.")
        if as_json and not output:
            raise mistake("This input takes several requests. Add -o rows.jsonl, or drop --json.")
        if top_k and text and text["task"] == "rerank":
            raise mistake("A job scores every text, in their order. Drop --top-k.")
        job.run(chain(texts, unread) if text else find_pictures(pictures), not text)
        if output:
            _show_saved(output, output.stat().st_size, as_json)

    if takes_lines(output) and not (text or pictures):
        raise mistake("A .jsonl file takes the rows of texts or pictures. Save this as an .npz.")
    if (
        takes_lines(output)
        or (output and len(texts) > len(inputs))
        or not are_all_texts
        or any(path.is_dir() for path in pictures)
        or sum(path.stat().st_size for path in pictures) > _MOST_PICTURE_BYTES
    ):
        return run_job()

    read = (one for argument in inputs for one in _read(argument, only_input, bool(pipeline)))
    given = [("text", texts, "")] if text else list(read)
    summed_up = None if as_json or output or outputs else text
    if summed_up and summed_up["task"] != "entities":
        # Shares are worked out here, from all the classes.
        options["top_k"] = summed_up["width"] if summed_up["task"] == "classify" else None
        options["score"] = None
    request = _request(options, given)
    try:
        if output:
            headers = {"Accept": "application/x-npz"}
            with client.stream("POST", "/infer", headers=headers, **request) as npz:
                return _show_saved(output, output.write_bytes(npz.read()), as_json)
        if pipeline and pipeline["streams"] and not (as_json or top_k):
            for result in client.post_for_events("/infer", **request):
                show_result(result)
            return None
        reply = client.call("POST", "/infer", **request)
    except TooLarge as error:
        # One picture that is too large would be so in any request.
        if len(texts or pictures) < 2 or error.code == "image_too_large":
            raise
        return run_job()
    files = [(source, value) for _, value, source in given if isinstance(value, bytes)]
    if draw:
        draw_boxes(files, reply["detections"], draw)
    if as_json:
        return show_json(reply)
    if "entities" in reply:
        return show_entities(reply["entities"])
    if summed_up:
        return show_answer(reply["outputs"][summed_up["output"]], texts, summed_up, top_k)
    sources = [source for source, _ in files]
    is_embedder = serving.get("options", {}).get("task") == "embed"
    if "pictures" in reply and is_embedder and not (outputs or top_k):
        return show_similarity(reply["outputs"]["embedding"], sources, "picture")
    return show_reply(reply, sources)


def _show_saved(output: Path, size: int, as_json: bool) -> None:
    from enginesmith.cli.terminal import say, show_json

    return show_json({"path": str(output), "bytes": size}) if as_json else say(f"Saved {output}.")


def _first_texts(unread: Iterator[Any]) -> tuple[list[Any], bool]:
    """Reads as many texts as one request may hold, and tells whether those are all."""
    texts, size = [], 0
    for text in unread:
        texts.append(text)
        if (size := size + sys.getsizeof(str(text))) > _MOST_TEXT_BYTES:
            return texts, False
    return texts, True


def _picture_paths(arguments: list[str], build: Mapping[str, Any]) -> list[Path]:
    """Returns the arguments as paths if all are pictures or folders, for a single image input."""
    from enginesmith.cli.bulk.rows import is_picture_file

    images = list(build.get("images") or ())
    prefix = f"{images[0]}=" if images else ""
    sources = (a if _is_file(a) else a.removeprefix(prefix) for a in arguments)
    paths = [os.path.expanduser(source.removeprefix("@")) for source in sources]
    if len(images) == 1 and all(os.path.isdir(path) or is_picture_file(path) for path in paths):
        return list(map(Path, paths))
    if folder := next(filter(os.path.isdir, paths), None):
        raise mistake(
            f"{folder} is a folder. That serves a model with one image input (see --image of "
            "`upload`), and only pictures may go with it."
        )
    return []


def _stated(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _are_texts(arguments: list[str], tensors: list[Mapping[str, Any]]) -> bool:
    """Tells whether the arguments are texts.

    A model with a tokenizer still takes its token tensors.
    """
    named = tuple(f"{one['name']}=" for one in tensors if one["name"] != "text")
    files = (a for a in arguments if a.lower().endswith((".npy", ".npz", ".json")))
    return not any(map(_is_file, files)) and not any(a.startswith(named) for a in arguments)


def _read(
    argument: str, only_input: Callable[[], str], takes_words: bool
) -> Iterator[tuple[str, Any, str]]:
    """Yields each input's name, its JSON value or the bytes of its file, and where that came from.

    A pipeline `takes_words`: what follows NAME= is text, if it is neither a file nor JSON.
    """
    name, equals, source = argument.partition("=")
    if not equals or _is_file(argument):
        name, source = "", argument
    path = Path(os.path.expanduser(source.removeprefix("@")))
    value: Any
    if takes_words and name and not _is_file(source) and _WORDS.fullmatch(source):
        value = source
    elif not _is_file(source):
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
    stated = _stated(options)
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
