"""Holds a reply against an example's. It runs nothing, so any source of replies can use it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from enginesmith.core.names import quoted
from enginesmith.core.tensors import DTYPES, Array, Arrays, is_float
from enginesmith.examples.file import Example
from enginesmith.tasks.comparing import Leeway, TaskComparer, first_difference, shown
from enginesmith.tasks.serving import stated_parameters
from enginesmith.verification.comparison import Comparer, Pair, Rule

Document = Mapping[str, Any]

# A tolerance is a share of the largest value. As a share of a vector's length, it needs more room.
_VECTOR_MARGIN = 2
# Among this many whole numbers, as in a map of classes, a near tie is to be expected.
_MANY_CHOICES = 100


@dataclass(frozen=True)
class Judge:
    # As a share of an output's largest value.
    tolerance: float
    task: TaskComparer = field(default_factory=TaskComparer)
    # What a build learned of each output. See `Comparer`.
    rules: Mapping[str, Rule] = field(default_factory=dict)
    scales: Mapping[str, float] = field(default_factory=dict)
    instability: Mapping[str, float] = field(default_factory=dict)

    def difference(self, example: Example, reply: Document) -> str | None:
        """Says how a reply of /infer, as parsed JSON, departs from the example's."""
        try:
            return next(filter(None, self._differences(example, reply)), None)
        except (TypeError, ValueError, KeyError, AttributeError, OverflowError) as error:
            return f"its reply is not in the form that /infer gives ({error!r:.100})"

    def has_values(self, example: Example) -> bool:
        """Tells whether its reply states an answer, and not only a shape or a picture's fit."""
        reply = example.reply or {}
        outputs = reply.get("outputs", {}).values()
        fields = reply.keys() - {"outputs", *self.task.preparation_fields}
        return bool(fields) or any(output.keys() & {"data", "classes"} for output in outputs)

    @property
    def _tolerance(self) -> float:
        return max(self.tolerance, self.task.least_tolerance)

    def _differences(self, example: Example, reply: Document) -> Iterator[str | None]:
        request = example.request
        leeway = Leeway(self._tolerance, stated_parameters(request), request.top_k)
        for name, expected in (example.reply or {}).items():
            if name not in reply:
                yield f"the reply has no '{name[:80]}', only {_listed(reply)}"
            elif name == "outputs":
                yield from self._of_outputs(expected, reply[name])
            else:
                yield from self._of_field(name, expected, reply[name], leeway)

    def _of_field(self, name: str, expected: Any, actual: Any, leeway: Leeway) -> Iterator[str]:
        if len(expected) != len(actual):
            yield f"'{name}' has {len(actual)} rows, not {len(expected)}"
        task = TaskComparer() if name in self.task.preparation_fields else self.task
        for row, pair in enumerate(zip(expected, actual, strict=True)):
            found = task.compare_row(*pair, leeway)
            if (count := len(found.differences)) > int(found.judged * task.stray_share):
                more = f"; and {count - 2} more" * (count > 2)
                yield f"in row {row} of '{name}', {'; '.join(found.differences[:2])}{more}"

    def _of_outputs(self, expected: Document, actual: Document) -> Iterator[str | None]:
        wanted, given = {}, {}
        for name, output in expected.items():
            if name not in actual:
                yield f"the reply has no output '{name[:80]}', only {_listed(actual)}"
            plain = {key: output[key] for key in output.keys() - {"data", "classes"}}
            yield first_difference(plain, actual[name], 0, f"output '{name}'")
            for key in output.keys() - actual[name].keys():
                yield f"output '{name}' has no '{key}'. top_k gives 'classes' in place of 'data'"
            if "classes" in output:
                yield from self._of_classes(name, output["classes"], actual[name])
            if "data" in output:
                wanted[name] = _array(output["data"], actual[name]["datatype"])
                given[name] = _array(actual[name]["data"], actual[name]["datatype"])
        for name in wanted:
            yield self._of_tensor(name, wanted, given)

    def _of_tensor(self, name: str, wanted: Arrays, given: Arrays) -> str | None:
        want, have = wanted[name], given[name]
        if name in self.task.vectors and want.shape == have.shape and want.ndim == 2:
            return self._of_vectors(name, want, have)
        rules = {other: self._rule(other, array) for other, array in given.items()}
        comparer = Comparer(rules, self._tolerance, [wanted])
        for other, array in given.items():
            scale = max(comparer.scales[other], self.scales.get(other, 0))
            comparer.scales[other] = scale if is_float(array.dtype) else 1.0
        flaw = comparer.compare(name, [Pair(wanted, given, self.instability)]).flaw
        return flaw and flaw + _worst_value(want, have)

    def _rule(self, name: str, array: Array) -> Rule:
        rule = self.rules.get(name, Rule())
        may_tie = not rule.is_continuous and array.size >= _MANY_CHOICES
        return rule if is_float(array.dtype) or may_tie or rule.kind == "random" else Rule("exact")

    def _of_vectors(self, name: str, want: Array, have: Array) -> str | None:
        """Measures each vector's distance, which one large dimension cannot hide."""
        share = _VECTOR_MARGIN * self._tolerance
        rounding = self.instability.get(name, 0) * math.sqrt(want.shape[1])
        for row, (ours, theirs) in enumerate(zip(want, have, strict=True)):
            length, other = float(np.linalg.norm(ours)), float(np.linalg.norm(theirs))
            if np.linalg.norm(ours - theirs) <= max(share * length, rounding):
                continue
            cosine, least = ours @ theirs / ((length * other) or 1), 1 - share**2 / 2
            if cosine >= least:
                return f"row {row} of output '{name}' has the length {other:.4g}, not {length:.4g}"
            return (
                f"row {row} of output '{name}' has a cosine of {cosine:.6f} to the expected "
                f"vector, where {least:.6f} is needed"
            )
        return None

    def _of_classes(self, name: str, expected: Any, output: Document) -> Iterator[str]:
        largest = max((abs(one["score"]) for one in _entries(output["classes"])), default=0)
        slack = self._tolerance * max(largest, self.scales.get(name, 0))
        slack = max(slack, self.instability.get(name, 0))
        rule = self.rules.get(name, Rule())
        if output["score"] == "softmax":  # A share moves by at most half of its logits' error.
            slack = self._tolerance * max(self.scales.get(name, 0) / 4, 1)
        elif rule.kind in ("softmax", "sigmoid"):
            slack = max(slack, 2 * self._tolerance)
        rows, found = list(_rankings(expected)), list(_rankings(output["classes"]))
        if len(rows) != len(found):
            yield f"output '{name}' has {len(found)} rows of classes, not {len(rows)}"
        for row, (wanted, given) in enumerate(zip(rows, found, strict=True)):
            if not _is_same_ranking(wanted, given, slack):
                yield f"row {row} of output '{name}' ranks {shown(given)}, not {shown(wanted)}"


def _is_same_ranking(wanted: list[Document], given: list[Document], slack: float) -> bool:
    """Tells whether `given` starts with those classes. Near ties may change places."""
    if len(wanted) > len(given):
        return False
    for entry, in_place in zip(wanted, given, strict=False):
        key = "index" if "index" in entry else "label"
        same = next((one for one in given if one[key] == entry.get(key, in_place[key])), None)
        if same is None:  # It may have tied with the last class that top_k lets through.
            gap = abs(entry.get("score", math.inf) - given[-1]["score"])
            if len(given) == 1 or gap > slack:
                return False
        elif first_difference(entry, same, slack) or abs(same["score"] - in_place["score"]) > slack:
            return False
    return True


def _rankings(classes: list[Any]) -> Iterator[list[Document]]:
    if classes and isinstance(classes[0], list):
        for inner in classes:
            yield from _rankings(inner)
    else:
        yield classes


def _entries(classes: list[Any]) -> Iterator[Document]:
    return (entry for ranking in _rankings(classes) for entry in ranking)


def _array(data: Any, datatype: str) -> Array:
    if datatype == "BYTES":
        return np.array(data, object)
    # A cast to whole numbers would make 1.5 equal to 1.
    return np.array(data, np.float64) if is_float(DTYPES[datatype]) else np.array(data)


def _worst_value(want: Array, have: Array) -> str:
    if want.shape != have.shape or not want.size:
        return ""
    errors = np.abs(want - have) if is_float(have.dtype) else want != have
    place = np.unravel_index(np.argmax(errors), want.shape)
    values = (shown(np.asarray(array[place]).item()) for array in (have, want))
    return f". At {list(map(int, place))} it is {', not '.join(values)}"


def _listed(names: Document) -> str:
    return quoted(names) or "others that a request must name"
