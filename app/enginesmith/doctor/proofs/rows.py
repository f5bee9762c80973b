"""Tests whether requests can share a batch: no row may depend on the others, or on its place."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from enginesmith.backends.interface import RunError
from enginesmith.backends.messages import without_noise
from enginesmith.core.tensors import FREE, Array, Arrays, TensorSpec, is_float
from enginesmith.doctor.profiles.prober import Prober
from enginesmith.doctor.profiles.space import Sizes, Space, resized
from enginesmith.verification.comparison import Comparer, Rule

Run = Callable[[Arrays], Arrays]

_LARGE = 1000


def layout_obstacle(space: Space, outputs: Sequence[TensorSpec]) -> str | None:
    """What rules batching out from the shapes alone."""
    for spec in space.specs:
        if spec.is_shape_tensor or spec.name in space.valued:
            return f"the values of input '{spec.name}' set shapes, so they hold for a whole run"
        if not spec.shape:
            return f"input '{spec.name}' is a scalar, so it holds for a whole run"
        if spec.shape[0] != FREE:
            return f"the first axis of input '{spec.name}' is fixed at {spec.shape[0]}"
        if spec.name not in space.batched_inputs():
            return f"the first axis of input '{spec.name}' is not the batch"
    for spec in outputs:
        if not spec.shape:
            return f"output '{spec.name}' is one number for the whole batch"
    return None


class RowTest:
    def __init__(self, run: Run, prober: Prober, rules: Mapping[str, Rule], tolerance: float):
        self._run = run
        self._prober = prober
        self._space = prober.space
        self._rules = rules
        self._tolerance = tolerance

    def obstacle(self, sizes: Sizes, batches: Sequence[int], fewest: int) -> str | None:
        """None if rows are independent at each size of `batches`. `fewest` is the lowest size."""
        if any(rule.kind == "random" for rule in self._rules.values()):
            return "the model draws random numbers"
        for batch in batches:
            try:
                if found := self._at(resized(sizes, self._space.batch, batch), batch, fewest):
                    return found
            except RunError as error:
                return f"the model fails at some batch sizes ({without_noise(str(error))})"
        return None

    def unrelated_batches(self, sizes: Sizes) -> str | None:
        """Inputs that can differ in their number of rows do not form one batch."""
        space = self._space
        if len({space.axes[place].name or place for place in space.batch}) == 1:
            return None
        for place in space.batch:
            try:
                uneven = resized(resized(sizes, space.batch, 2), [place], 3)
                self._run(self._prober.inputs(uneven, 0))
            except RunError:
                continue
            return f"input '{space.axes[place].input}' may have its own number of rows"
        return None

    def _at(self, sizes: Sizes, batch: int, fewest: int) -> str | None:
        inputs = self._prober.inputs(sizes, 0)
        outputs = self._run(inputs)
        for name in self._rules:
            if outputs[name].shape[:1] != (batch,):
                shape = list(outputs[name].shape)
                return f"output '{name}' has the shape {shape} for {batch} rows of input"
        if found := self._other_rows(inputs, outputs, sizes, batch):
            return found
        by_row = {name: outputs[name] for name in self._rules}
        for rule in self._rules.values():
            scores = outputs.get(rule.scores or "")
            if scores is not None and len(scores) == batch and rule.axis % scores.ndim:
                by_row[str(rule.scores)] = scores
        comparer = Comparer(self._rules, self._tolerance, [by_row])
        for order, change in (
            (np.roll(np.arange(batch), 1), "its place in the batch"),
            (np.arange(batch)[-fewest:], "the size of the batch"),
        ):
            moved = self._run({name: array[order] for name, array in inputs.items()})
            expected = {name: array[order] for name, array in by_row.items()}
            if flaw := comparer.first_flaw([(expected, moved)]):
                return f"a row's answer depends on {change}: {flaw}"
        return None

    def _other_rows(self, inputs: Arrays, outputs: Arrays, sizes: Sizes, batch: int) -> str | None:
        """At one shape the arithmetic is the same, so a row must not change by a single bit."""
        compared = False
        for row, others in self._neighbours(sizes, batch):
            mixed = {name: array.copy() for name, array in others.items()}
            for name, array in inputs.items():
                mixed[name][row] = array[row]
            try:
                changed = self._run(mixed)
            except RunError:
                continue  # The model does not take such values.
            compared = True
            for name in self._rules:
                if not _identical(outputs[name], changed[name], row):
                    return f"a row of output '{name}' changes when the other rows of its batch do"
        return None if compared else "no other inputs could be found that the model accepts"

    def _neighbours(self, sizes: Sizes, batch: int) -> Iterator[tuple[int, Arrays]]:
        first, middle, last = 0, batch // 2, batch - 1
        yield first, self._prober.inputs(sizes, 1)
        fresh = self._prober.inputs(sizes, 2, generated=True)
        yield last, fresh
        for row, factor in ((middle, 0), (first, _LARGE), (last, -_LARGE), (middle, np.nan)):
            yield row, {s.name: _scaled(fresh[s.name], s, factor) for s in self._space.specs}


def _scaled(array: Array, spec: TensorSpec, factor: float) -> Array:
    if is_float(spec.dtype):
        return np.asarray(array.astype(np.float64) * factor).astype(spec.dtype)
    if factor == 0:
        return np.zeros_like(array)
    if spec.bounds:
        return np.full_like(array, spec.bounds[1]) if factor > 0 else array
    if spec.datatype == "BOOL" or np.isnan(factor):
        return np.ones_like(array)
    limits = np.iinfo(spec.dtype)
    return np.clip(array * float(factor), limits.min, limits.max).astype(spec.dtype)


def _identical(before: Array, after: Array, row: int) -> bool:
    if before.shape != after.shape:
        return False
    left, right = before[row], after[row]
    return bool(np.all((left == right) | ((left != left) & (right != right))))
