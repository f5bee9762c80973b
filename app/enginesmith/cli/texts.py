"""Texts as arguments of `infer`, and the answer as similarities, ranks, classes or entities."""

import json
import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from enginesmith.cli.exits import mistake, not_utf8
from enginesmith.cli.terminal import say, show_table
from enginesmith.core.lines import split_lines
from enginesmith.tasks.text.spec import shares

_BLOCK_BYTES = 2**20
_SHOWN_CHARACTERS = 60
_SHOWN_CLASSES = 5
_SHOWN_VALUES = 6
# With more texts, each is compared with the first alone.
_MATRIX_TEXTS = 8
# A text may well start with @ or [, so only these are taken for a mistyped file or list.
_FILE_NAME = re.compile(r"(?!text=)(\S+\.txt|@\S+\.\w+)", re.I)
_LIST_OF_TEXTS = re.compile(r"""[\s\[]*\[\s*["']""")


def read_texts(arguments: list[str]) -> Iterator[str]:
    """Reads each argument as a text, a JSON list of texts, or @FILE or - with one on each line."""
    for given in arguments:
        argument = given.removeprefix("text=") if given.startswith("text=@") else given
        path = os.path.expanduser(argument.removeprefix("@"))
        is_file = os.path.isfile(path) and (argument[0] == "@" or path.lower().endswith(".txt"))
        if argument == "-" or is_file:
            yield from _lines_of(Path(path) if is_file else None)
        elif _FILE_NAME.fullmatch(argument):
            literal = shlex.quote(f"text={json.dumps(argument)}")
            raise mistake(f"There is no file {path}. To send it as a text, write {literal}")
        elif os.path.isfile(path) and Path(path).suffix:
            raise mistake(
                f"{path} is a file, and this model takes text. Write @{argument} to read a text "
                f"from each line, or text={argument} to send its name."
            )
        elif argument.startswith("text=") or _LIST_OF_TEXTS.match(argument):
            yield from _stated(argument.removeprefix("text="))
        else:
            yield argument


def _lines_of(path: Path | None) -> Iterator[str]:
    """Reads a file, or else standard input. A blank line is an empty text, and keeps its row."""
    with path.open("rb") if path else nullcontext(sys.stdin.buffer) as file:
        lines_read = 0
        while block := b"".join(file.readlines(_BLOCK_BYTES)):
            # Or a last line that stands alone would be split at its carriage returns.
            ending = b"\n" if lines_read and not block.endswith(b"\n") else b""
            try:
                lines = split_lines(block + ending)
            except UnicodeDecodeError as error:
                raise not_utf8(error, path or "standard input", lines_read) from None
            lines_read += len(lines)
            yield from lines


def _stated(value: str) -> list[str]:
    try:
        parsed = json.loads(value) if value.lstrip().startswith(("[", '"')) else value
    except ValueError as error:
        if _LIST_OF_TEXTS.match(value):
            message = f"""The texts are no JSON list ({error}). Write '["a cat", "a dog"]'"""
            raise mistake(message) from None
        parsed = value
    return parsed if isinstance(parsed, list) else [parsed]


def text_input(texts: Iterable[str], query: str | None, model: Mapping[str, Any]) -> Iterator[Any]:
    """Yields each text as the model takes it: alone, or in a pair with the query."""
    is_ranking = model["task"] == "rerank"
    if query is not None and not is_ranking:
        raise mistake(f"--query serves a model that reranks, and this has task={model['task']}.")
    for text in texts:
        if query is None and is_ranking and isinstance(text, str):
            raise mistake("This model ranks texts against a query. Give one with --query.")
        yield text if query is None else [query, text]


def show_answer(
    output: Mapping[str, Any], texts: list[Any], model: Mapping[str, Any], top_k: int | None
) -> None:
    """Shows a text model's answer. A classifier's `output` has all its classes, with raw scores."""
    if model["task"] == "embed":
        return show_similarity(output, texts, "text")
    if model["task"] == "rerank":
        logits = np.array(output["data"], float).reshape(len(texts), -1)
        scores = shares(logits, model["activation"])[:, -1]
        order = np.argsort(-scores, kind="stable")[:top_k]
        # A long query would fill every row.
        is_one_query = len({query for query, _ in texts}) == 1
        shown = [pair[1] if is_one_query else pair for pair in texts]
        ranked = [(n, f"{scores[n]:.4g}", _excerpt(shown[n])) for n in order]
        return show_table(("INDEX", "SCORE", "TEXT"), ranked)
    rows = []
    lists = output["classes"] if isinstance(output["classes"][0], list) else [output["classes"]]
    for text, classes in zip(texts, lists, strict=True):
        (scores,) = shares(np.array([[c["score"] for c in classes]], float), model["activation"])
        for rank, one in enumerate(classes[: top_k or _SHOWN_CLASSES]):
            title = "" if rank else _excerpt(text)
            rows.append((title, one["index"], f"{scores[rank]:.4g}", one["label"]))
    return show_table(("TEXT", "INDEX", "SCORE", "LABEL"), rows)


def show_entities(entities: list[list[Mapping[str, Any]]]) -> None:
    rows = [
        (
            index,
            one["label"],
            f"{one['score']:.4g}",
            one["start"],
            one["end"],
            _excerpt(one["text"]),
        )
        for index, found in enumerate(entities)
        for one in found
    ]
    if not rows:
        return say("No entities were found.")
    return show_table(("INDEX", "LABEL", "SCORE", "START", "END", "TEXT"), rows)


def show_similarity(output: Mapping[str, Any], texts: list[Any], kind: str) -> None:
    """Compares the vectors of texts, or of whatever `kind` of thing the `texts` name."""
    vectors = np.array(output["data"], float)
    if len(texts) == 1:
        start = ", ".join(f"{value:.4f}" for value in vectors[0, :_SHOWN_VALUES])
        return say(f"A vector of {vectors.shape[1]}: [{start}, ...]. Give more {kind}s to compare.")
    units = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    others = units if len(texts) <= _MATRIX_TEXTS else units[:1]
    say(f"Cosine similarity of vectors of {vectors.shape[1]}", "bold")
    rows = [
        (n, *(f"{value:.3f}" for value in row), _excerpt(texts[n]))
        for n, row in enumerate(units @ others.T)
    ]
    return show_table(("INDEX", *(f"TO {n}" for n in range(len(others))), kind.upper()), rows)


def _excerpt(item: Any) -> str:
    text = item if isinstance(item, str) else " | ".join(item)
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[: _SHOWN_CHARACTERS - 3]}..."
