"""One repair applied to one file, in a form that a refit can repeat."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from enginesmith.core.findings import Finding
from enginesmith.doctor.graph import graph_files
from enginesmith.doctor.graph.editing import values_of
from enginesmith.doctor.graph.shape_inference import infer, tidy
from enginesmith.doctor.repairs import functions
from enginesmith.doctor.repairs.catalog import BY_CODE
from enginesmith.doctor.repairs.repair import Place, Repair


@dataclass(frozen=True)
class Step:
    repair: Repair
    blamed: tuple[str, ...] = ()

    def __str__(self) -> str:
        return " ".join((self.repair.code, *self.blamed))

    @classmethod
    def parse(cls, text: str) -> "Step":
        code, *blamed = text.split(" ")
        return cls(BY_CODE[code], tuple(blamed))


class Rewriter:
    """Applies steps to copies of one file, which it reads once for all that change nothing."""

    def __init__(self, source: Path) -> None:
        self._source = source
        self._untouched: ir.Model | None = None

    def write(self, step: Step, target: Path) -> list[Place]:
        """Writes `target` only if something changed."""
        model, self._untouched = self._untouched, None
        if model is None or step.repair is functions.INLINE:
            model = graph_files.load(self._source)
            if step.repair is not functions.INLINE:
                functions.inline(model, ())  # The other repairs see no further than the graph.
            infer(model)
        values = list(values_of(model))
        places = step.repair.rewrite(model, step.blamed)
        if places:
            tidy(model)
            for value in (value for node in model.graph for value in node.outputs):
                if not value.is_graph_output():
                    value.type = None  # Behind an unknown operator it was only a guess.
            graph_files.save(model, target)
        elif list(values_of(model)) == values:  # A rule that gives up may leave some behind.
            self._untouched = model
        return places


def replay(model: Path, steps: Sequence[str], work_dir: Path) -> Path:
    """Repeat `steps` on the same graph with other weights."""
    current = model
    for step in map(Step.parse, steps):
        path = fresh_path(work_dir, step.repair.code)
        if Rewriter(current).write(step, path):
            if current != model:
                graph_files.remove(current)
            current = path
    return current


def fresh_path(work_dir: Path, stem: str) -> Path:
    paths = (work_dir / f"{stem}-{number}.onnx" for number in itertools.count(1))
    return next(path for path in paths if not path.exists())


def describe(repair: Repair, places: Sequence[Place]) -> Finding:
    first = places[0]
    return Finding(
        repair.severity,
        repair.code,
        repair.message.format(places=name_places(places)),
        repair.fix,
        node=first.name if first.op else None,
        repaired=True,
        op=first.op,
        input=None if first.op else first.name,
    )


def name_places(places: Sequence[Place], most: int = 5) -> str:
    distinct = list(dict.fromkeys(places))
    # One of each operator first, so that a short list still shows every kind.
    leaders = {place.op: place for place in reversed(distinct)}
    shown = sorted(distinct, key=lambda place: leaders[place.op] is not place)
    shown = shown[: max(most, len(leaders))]
    text = ", ".join(f"'{one.name}' ({one.op})" if one.op else f"'{one.name}'" for one in shown)
    return text if len(shown) == len(distinct) else f"{text} and {len(distinct) - len(shown)} more"
