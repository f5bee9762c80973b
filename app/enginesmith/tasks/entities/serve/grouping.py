"""Joins the labels of single tokens into entities, as transformers' pipeline does."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

from enginesmith.core.tensors import Array
from enginesmith.tasks.entities.options import Aggregation
from enginesmith.tasks.entities.serve.windows import Window
from enginesmith.tasks.entities.spec import Entity

_OUTSIDE = "O"


class _Piece(NamedTuple):
    """A token or a word, with its best label."""

    label: str
    score: float
    start: int
    end: int

    @property
    def kind(self) -> str:
        return self.label[2:] if self.label.startswith(("B-", "I-")) else self.label


def entities_in(
    text: str, window: Window, shares: Array, labels: Sequence[str], aggregation: Aggregation
) -> Iterator[Entity]:
    """Yields the entities in a window. `shares` has a row for each of the window's tokens."""
    groups: list[list[_Piece]] = []
    for piece in _pieces(window, shares, labels, aggregation):
        if not groups or piece.label.startswith("B-") or piece.kind != groups[-1][-1].kind:
            groups.append([])
        groups[-1].append(piece)
    for group in groups:
        label, start, end = group[0].label.split("-", 1)[-1], group[0].start, group[-1].end
        if label != _OUTSIDE:
            score = fmean(piece.score for piece in group)
            yield Entity(label=label, score=score, start=start, end=end, text=text[start:end])


def without_repeats(entities: list[Entity]) -> list[Entity]:
    """Keeps the longer or else the surer of entities that overlap, as those of two windows do."""
    kept: list[Entity] = []
    for entity in sorted(entities, key=lambda entity: entity["start"]):
        if kept and entity["start"] < kept[-1]["end"]:
            kept[-1] = max(kept[-1], entity, key=lambda one: (len(one["text"]), one["score"]))
        else:
            kept.append(entity)
    return kept


def _pieces(
    window: Window, shares: Array, labels: Sequence[str], aggregation: Aggregation
) -> Iterator[_Piece]:
    count, is_simple = len(window.ids), aggregation == "simple"
    starts = [n for n in range(count) if is_simple or not (n and window.continues[n])]
    for start, end in pairwise([*starts, count]):
        word = shares[start:end]
        if aggregation == "average":
            scores = word.mean(0)
        else:
            scores = word[word.max(1).argmax() if aggregation == "max" else 0]
        best = int(scores.argmax())
        span = window.spans[start][0], window.spans[end - 1][1]
        yield _Piece(labels[best], float(scores[best]), *span)
