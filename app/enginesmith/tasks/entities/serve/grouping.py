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
    last_kind = None
    for piece in _pieces(window, shares, labels, aggregation):
        if (kind := piece.kind) != last_kind or piece.label.startswith("B-"):
            groups.append([])
        groups[-1].append(piece)
        last_kind = kind
    for group in groups:
        label, start, end = group[0].label.split("-", 1)[-1], group[0].start, group[-1].end
        if label != _OUTSIDE:
            score = fmean([piece.score for piece in group])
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
    words, scores = list(pairwise([*starts, count])), shares[starts]
    for place, (start, end) in enumerate(words if aggregation in ("average", "max") else ()):
        if end - start > 1:
            word = shares[start:end]
            scores[place] = word.mean(0) if aggregation == "average" else word[word.max(1).argmax()]
    bests = zip(scores.argmax(1).tolist(), scores.max(1).tolist(), strict=True)
    for (start, end), (best, score) in zip(words, bests, strict=True):
        yield _Piece(labels[best], score, window.spans[start][0], window.spans[end - 1][1])
