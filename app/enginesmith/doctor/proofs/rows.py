"""Tests whether requests can share a batch: no row may depend on the others, or on its place."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice

import numpy as np

from enginesmith.backends.interface import RunError
from enginesmith.backends.messages import without_noise
from enginesmith.core.tensors import FREE, Array, Arrays, TensorSpec, is_float
from enginesmith.doctor.graph.outline import Outline
from enginesmith.doctor.profiles.prober import Prober
from enginesmith.doctor.profiles.space import Sizes, Space, resized
from enginesmith.doctor.proofs.size_uses import node_using_size
from enginesmith.verification.comparison import Comparer, Pair, Rule

Run = Callable[[Arrays], Arrays]

_LARGE = 1000
# Requests share a run only if such inputs are equal, so each request's are compared.
_MOST_SHARED_VALUES = 64


class RowsDepend(Exception):
    """Says why requests cannot share a run."""


def require_batch_layout(space: Space, rules: Mapping[str, Rule]) -> None:
    """Raises RowsDepend for whatever rules batching out before any run."""
    axes = space.batch_axes()
    for spec in space.specs:
        if spec.is_shape_tensor or spec.name in space.valued:
            raise RowsDepend(f"the values of input '{spec.name}' set shapes for a whole run")
        is_small = math.prod(spec.shape) <= _MOST_SHARED_VALUES or spec.optional
        if spec.name in axes or (axes and is_small and FREE not in spec.shape):
            continue
        if spec.shape[:1] == (FREE,):
            raise RowsDepend(f"input '{spec.name}' has its own number of rows")
        first = f"fixed at {spec.shape[0]}" if spec.shape else "missing"
        raise RowsDepend(f"the first axis of input '{spec.name}' is {first}")
    if len(axes) < len(space.batch):
        raise RowsDepend("an input has the batch on two axes")
    if any(rule.kind == "random" for rule in rules.values()):
        raise RowsDepend("the model draws random numbers")


def require_rowwise_wiring(outline: Outline, space: Space) -> None:
    """Checks a graph that cannot be run node by node. A fixed size has no room for rows."""
    from_rows = outline.downstream(space.batch_axes())
    for node in outline.nodes:
        decides = node.proto.input[: {"If": 1, "Loop": 2}.get(node.op, 0)]
        shapes = [outline.shape(name) for name in from_rows.intersection(node.proto.output)]
        is_total = node.op.startswith("Reduce") and not (node.input(1) or node.attribute("axes"))
        is_fixed = any(shape is not None and FREE not in shape for shape in shapes)
        if from_rows.intersection(decides) or is_fixed or (is_total and shapes):
            raise RowsDepend(f"node '{node.label}' ({node.op}) works across the rows")
    if user := node_using_size(outline, is_batch=True):
        raise RowsDepend(f"node '{user.label}' ({user.op}) can use the size of the batch")


class RowTest:
    """Runs a model on batches. Each test raises RowsDepend if it fails."""

    def __init__(self, run: Run, prober: Prober, rules: Mapping[str, Rule], tolerance: float):
        self._run = run
        self._prober = prober
        self._space = prober.space
        self._axes = prober.space.batch_axes()
        self._rules = rules
        self._tolerance = tolerance

    def output_axes(self, sizes: Sizes, fewest: int, batch: int) -> dict[str, int]:
        """Finds the one axis of each output that follows the batch size."""
        few, many = (self._answer(self._inputs(sizes, rows)) for rows in (fewest, batch))
        axes = {}
        for name in self._rules:
            before, after = few[name].shape, many[name].shape
            changes = [(a, b) for a, b in zip(before, after, strict=False) if a != b]
            if len(before) != len(after) or changes != [(fewest, batch)]:
                raise RowsDepend(f"output '{name}' has the shape {list(after)} for {batch} rows")
            axes[name] = next(axis for axis, size in enumerate(before) if size != after[axis])
        return axes

    def compare(
        self, sizes: Sizes, fewest: int, batch: int, axes: Mapping[str, int], is_followed: bool
    ) -> None:
        """Checks that a row keeps its answer when its batch changes.

        Unless the rows were followed through the graph, this is all the evidence. A row may then
        not change by a single bit, whatever extreme values its neighbours take.
        """
        inputs = self._inputs(sizes, batch)
        outputs, axes = self._answer(inputs), dict(axes)
        for name, rule in self._rules.items():
            if outputs[name].shape[axes[name] :][:1] != (batch,):
                raise RowsDepend(f"output '{name}' does not have {batch} rows for {batch}")
            scores = outputs.get(rule.scores or "")
            if scores is not None and len(scores) == batch and rule.axis % scores.ndim:
                axes.setdefault(str(rule.scores), 0)
        comparer = Comparer(self._rules, self._tolerance, [outputs])
        strict = Comparer(dict.fromkeys(self._rules, Rule("exact")), 0, [outputs])
        for row, others in islice(
            self._neighbours(inputs, sizes, batch), 1 if is_followed else None
        ):
            try:
                changed = self._run(others)
            except RunError:
                continue  # The model does not take such values.
            pair = Pair(_picked(outputs, axes, [row]), _picked(changed, axes, [row]))
            if flaw := (comparer if is_followed else strict).first_flaw([pair]):
                raise RowsDepend(f"a row's answer changes with the other rows: {flaw}")
        for order, change in (
            (np.roll(np.arange(batch), 1).tolist(), "its place in the batch"),
            (list(range(batch))[-fewest:], "the size of the batch"),
        ):
            moved = self._answer(inputs | _picked(inputs, self._axes, order))
            if flaw := comparer.first_flaw([Pair(_picked(outputs, axes, order), moved)]):
                raise RowsDepend(f"a row's answer depends on {change}: {flaw}")

    def _inputs(self, sizes: Sizes, rows: int, seed: int = 0, generated: bool = False) -> Arrays:
        return self._prober.inputs(resized(sizes, self._space.batch, rows), seed, generated)

    def _answer(self, inputs: Arrays) -> Arrays:
        try:
            return self._run(inputs)
        except RunError as error:
            reason = without_noise(str(error))
            raise RowsDepend(f"the model fails at some batch sizes ({reason})") from None

    def _neighbours(self, inputs: Arrays, sizes: Sizes, batch: int) -> Iterator[tuple[int, Arrays]]:
        """Yields a row, and `inputs` with other values in all rows but that one."""
        first, middle, last = 0, batch // 2, batch - 1
        fresh = self._inputs(sizes, batch, 2, generated=True)
        experiments = [(first, self._inputs(sizes, batch, 1)), (last, fresh)]
        for row, factor in ((middle, 0), (first, _LARGE), (last, -_LARGE), (middle, np.nan)):
            scaled = {s.name: _scaled(fresh[s.name], s, factor) for s in self._space.specs}
            experiments.append((row, scaled))
        for row, others in experiments:
            mixed = {name: others[name].copy() for name in self._axes}
            for name, axis in self._axes.items():
                mixed[name].swapaxes(0, axis)[row] = inputs[name].swapaxes(0, axis)[row]
            yield row, inputs | mixed


def _picked(arrays: Arrays, axes: Mapping[str, int], rows: Sequence[int]) -> Arrays:
    return {name: arrays[name].take(rows, axis, mode="clip") for name, axis in axes.items()}


def _scaled(array: Array, spec: TensorSpec, factor: float) -> Array:
    if is_float(spec.dtype):
        return np.asarray(array.astype(np.float64) * factor).astype(spec.dtype)
    if spec.datatype == "BYTES":
        return np.full_like(array, "") if factor == 0 else array
    if factor == 0:
        return np.zeros_like(array)
    if spec.bounds:
        return np.full_like(array, spec.bounds[1]) if factor > 0 else array
    if spec.datatype == "BOOL" or np.isnan(factor):
        return np.ones_like(array)
    limits = np.iinfo(spec.dtype)
    return np.asarray(np.clip(array * float(factor), limits.min, limits.max)).astype(spec.dtype)
