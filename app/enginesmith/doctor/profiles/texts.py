"""Strings to try a model on. Any but its own words would all get the same answer."""

from collections import defaultdict

import numpy as np
from onnx import TensorProto

from enginesmith.doctor.graph.outline import Node, Outline

_VOCABULARIES = ("pool_strings", "cats_strings", "keys_strings")
_SPLITTING = ("Tokenizer", "StringSplit")
_ANY_WORDS = ("the", "Quick", "brown", "fox", "42", "café", "猫")
_TEXTS = 256
_MOST_COLUMNS = 1024
_MOST_WORDS = 12


def likely_texts(outline: Outline, name: str) -> list[list[str]]:
    """For each column of a table, or else one list for the whole input."""
    texts, shape = _sentences(outline, name), outline.shape(name) or ()
    if len(shape) != 2 or not 0 < shape[1] <= _MOST_COLUMNS:
        return [texts]
    categories = _categories(outline, name, shape[1])
    return [categories.get(column) or texts for column in range(shape[1])]


def _categories(outline: Outline, name: str, width: int) -> dict[int, list[str]]:
    """By column. An encoder may fail on a category of any other column."""
    found: dict[int, list[str]] = defaultdict(list)
    # For each column of a value, the column of the input that it holds.
    held: dict[str, list[int | None]] = {name: list(range(width))}
    for node in outline.nodes:
        if not node.proto.output or held.keys().isdisjoint(node.proto.input):
            continue
        columns = held.get(node.input(0), [])
        if node.op in ("Identity", "Reshape", "Flatten"):
            held[node.proto.output[0]] = columns
        elif node.op in ("Gather", "ArrayFeatureExtractor"):
            picks = outline.integers(node.input(1)) or []
            held[node.proto.output[0]] = [columns[i] for i in picks if 0 <= i < len(columns)]
        elif node.op == "Concat":
            widths = {one: (outline.shape(one) or (1,))[-1] for one in node.proto.input}
            parts = (held.get(one) or [None] * min(n, _MOST_COLUMNS) for one, n in widths.items())
            held[node.proto.output[0]] = [column for part in parts for column in part]
        else:
            for column in (column for column in columns if column is not None):
                found[column] += _vocabulary(node)
    return found


def _vocabulary(node: Node) -> list[str]:
    lists = (one.strings for one in node.proto.attribute if one.name in _VOCABULARIES)
    return [word.decode(errors="replace") for words in lists for word in words]


def _sentences(outline: Outline, name: str) -> list[str]:
    """The strings that the graph compares an input with, joined if it splits them."""
    reached = outline.downstream([name])
    nodes = [node for node in outline.nodes if not reached.isdisjoint(node.proto.input)]
    known: list[str] = []
    for node in nodes:
        if any(outline.element_type(one) in (0, TensorProto.STRING) for one in node.proto.input):
            known += _vocabulary(node)
        if node.op == "Equal":
            tensors = (outline.constants.get(one) for one in node.proto.input)
            known += (w.decode(errors="replace") for one in tensors if one for w in one.string_data)
    words = known or list(_ANY_WORDS)
    most = _MOST_WORDS if any(node.op in _SPLITTING for node in nodes) else 1
    generator = np.random.default_rng(0)
    counts = generator.integers(1, most, _TEXTS, endpoint=True)
    return [" ".join(words[i] for i in generator.integers(len(words), size=n)) for n in counts]
