"""Writes the Python of a pipeline from an ensemble's steps.

A name from a config.pbtxt becomes a string literal, or a keyword argument if it is a plain word.
"""

import json
import keyword
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from enginesmith.core.tensors import FREE, Shape

_WIDTH = 100
_INDENT = "    "
_RESHAPED = '''
def reshaped(array, before, after):
    """Reshapes as Triton does: each -1 of `after` takes the size at the next -1 of `before`."""
    free = (size for size, stated in zip(array.shape, before) if stated == -1)
    return array.reshape([next(free) if size == -1 else size for size in after])
'''


@dataclass(frozen=True)
class Reshape:
    before: Shape
    after: Shape

    @property
    def has_several_free(self) -> bool:
        return self.after.count(FREE) > 1


# A batch of one row is added or dropped between a model that batches and one that does not.
Change = Reshape | Literal["add_batch", "drop_batch"]


@dataclass(frozen=True)
class Origin:
    """Tells where a step's input, or an output of the ensemble, comes from."""

    # The place of the step that gives it. None is the request.
    step: int | None
    name: str
    changes: tuple[Change, ...] = ()
    # It is passed on only if the request has it.
    optional: bool = False


@dataclass(frozen=True)
class EnsembleStep:
    model: str
    inputs: dict[str, Origin]
    # Empty for all of the model's.
    outputs: list[str]


def write_pipeline(
    name: str,
    declared: Mapping[str, Mapping[str, str]],
    steps: Sequence[EnsembleStep],
    outputs: Mapping[str, Origin],
) -> str:
    """Returns the file's text. Each step must follow those that it reads from."""
    body = "\n".join(_indented(_Body(steps).lines(outputs)))
    parts = [f'"""The Triton ensemble {name}, as `enginesmith import` converted it."""\n']
    if len(_groups(steps)) < len(steps):
        parts.append("import asyncio\n")
    tables = (
        _bracketed(f"{variable} = {{", [f"{_text(k)}: {_text(v)}" for k, v in table.items()], "}")
        for variable, table in declared.items()
    )
    parts.append("".join(f"{line}\n" for table in tables for line in table))
    origins = [*outputs.values(), *(one for step in steps for one in step.inputs.values())]
    changes = (change for one in origins for change in one.changes)
    if any(isinstance(change, Reshape) and change.has_several_free for change in changes):
        parts.append(_RESHAPED)
    return "\n".join([*parts, f"\nasync def infer(inputs, models):\n{body}\n"])


class _Body:
    def __init__(self, steps: Sequence[EnsembleStep]) -> None:
        self._steps = steps
        words = [re.sub(r"[^a-z0-9]", "_", step.model.lower()) for step in steps]
        is_clear = len(set(words)) == len(words)
        self._words = words if is_clear else [f"{w}_{n}" for n, w in enumerate(words, 1)]
        # For each step, the expression that now gives its outputs.
        self._results: dict[int | None, str] = {None: "inputs"}

    def lines(self, outputs: Mapping[str, Origin]) -> Iterator[str]:
        for group in _groups(self._steps):
            if len(group) == 1:
                yield from self._call(f"from_{self._words[group[0]]} = await ", group[0])
            elif any(_reads_from(self._steps[place]) & set(group) for place in group):
                yield from self._as_tasks(group)
                continue
            else:
                yield from self._gathered(group)
            self._results |= {place: f"from_{self._words[place]}" for place in group}
        entries = [f"{_text(name)}: {self._value(one)}" for name, one in outputs.items()]
        yield from _bracketed("return {", entries, "}")

    def _gathered(self, group: Sequence[int]) -> Iterator[str]:
        results = ", ".join(f"from_{self._words[place]}" for place in group)
        yield f"{results} = await asyncio.gather("
        for place in group:
            yield from _indented(self._call("", place, ","))
        yield ")"

    def _as_tasks(self, group: Sequence[int]) -> Iterator[str]:
        """Starts each step as a task that waits for its own inputs, and for no other step."""
        words = {place: self._words[place] for place in group}
        self._results |= {place: f"(await from_{word})" for place, word in words.items()}
        for place, word in words.items():
            yield f"async def run_{word}():"
            yield from _indented(self._call("return await ", place))
            yield ""
        yield "async with asyncio.TaskGroup() as tasks:"
        yield from _indented([f"from_{w} = tasks.create_task(run_{w}())" for w in words.values()])
        self._results |= {place: f"from_{word}.result()" for place, word in words.items()}

    def _call(self, before: str, place: int, after: str = "") -> list[str]:
        step = self._steps[place]
        model = f"models[{_text(step.model)}]"
        if step.outputs:
            model += f".options(outputs=[{', '.join(map(_text, step.outputs))}])"
        arguments = [self._argument(name, origin) for name, origin in step.inputs.items()]
        return _bracketed(f"{before}{model}(", arguments, f"){after}")

    def _argument(self, name: str, origin: Origin) -> str:
        value = self._value(origin)
        if origin.optional:
            return f"**({{{_text(name)}: {value}}} if {_text(origin.name)} in inputs else {{}})"
        if re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name) and not keyword.iskeyword(name):
            return f"{name}={value}"
        return f"**{{{_text(name)}: {value}}}"

    def _value(self, origin: Origin) -> str:
        value = f"{self._results[origin.step]}[{_text(origin.name)}]"
        for change in origin.changes:
            if not isinstance(change, Reshape):
                value += "[None]" if change == "add_batch" else ".squeeze(0)"
            elif change.has_several_free:
                value = f"reshaped({value}, {list(change.before)}, {list(change.after)})"
            else:
                value += f".reshape({list(change.after)})"
        return value


def _groups(steps: Sequence[EnsembleStep]) -> list[list[int]]:
    """Cuts the steps wherever all that follow must wait for all that went before."""
    waits_for: list[set[int]] = []
    for step in steps:
        waits_for.append(_reads_from(step).union(*(waits_for[one] for one in _reads_from(step))))
    groups: list[list[int]] = [[]]
    for place in range(len(steps)):
        if place and all(earlier >= set(range(place)) for earlier in waits_for[place:]):
            groups.append([])
        groups[-1].append(place)
    return groups


def _reads_from(step: EnsembleStep) -> set[int]:
    return {origin.step for origin in step.inputs.values() if origin.step is not None}


def _text(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)


def _bracketed(opening: str, items: Sequence[str], closing: str) -> list[str]:
    line = f"{opening}{', '.join(items)}{closing}"
    if len(line) <= _WIDTH - 2 * len(_INDENT):
        return [line]
    return [opening, *(f"{_INDENT}{item}," for item in items), closing]


def _indented(lines: Iterable[str]) -> list[str]:
    return [line and f"{_INDENT}{line}" for line in lines]
