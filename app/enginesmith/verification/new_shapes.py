"""Checks a shape's first run against other batch sizes, for a runtime that gets some shapes wrong.

TensorRT-RTX 1.4 is far off at a few shapes, such as a small BERT at 40 or 42 tokens in all. No
build can try every shape. But rows are independent, so two batch sizes that agree are both right.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from enginesmith.backends import ladder
from enginesmith.backends.interface import Engine, RunError, RunShape
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import Arrays
from enginesmith.verification.cases import Case, largest_instability, taken_rows
from enginesmith.verification.comparison import Comparer, Pair

log = logging.getLogger(__name__)

Run = Callable[[Arrays, int], Arrays]

# Times the engine's tolerance. The fault moves an output by most of its range.
_MARGIN = 5
_MOST_WITNESSES = 2


class CheckedShapes(Engine):
    """Runs an engine off its lanes, each shape at a batch size that gives the right answer."""

    def __init__(
        self, engine: Engine, signature: Signature, verified: tuple[Sequence[Case], Comparer] | None
    ) -> None:
        """Wraps the engine. `verified` has its build's cases, and says how outputs may differ."""
        self._engine = engine
        self.is_on_gpu = engine.is_on_gpu
        self._signature = signature
        self._verified = verified if engine.has_wrong_shapes and signature.batchable else None
        self._right_rows: dict[RunShape, int] = {}

    def run(self, inputs: Arrays, profile: int) -> Arrays:
        return self._run(self._engine.run, inputs, profile)

    def run_new(self, inputs: Arrays, profile: int) -> Arrays:
        return self._run(self._engine.run_new, inputs, profile)

    def _run(self, run: Run, inputs: Arrays, profile: int) -> Arrays:
        if self._verified is None:
            return run(inputs, profile)
        signature = self._signature
        run_shape = RunShape(profile, tuple(inputs[spec.name].shape for spec in signature.inputs))
        if rows := self._right_rows.get(run_shape):
            return self._in_batches(run, inputs, run_shape, rows)
        own = ladder.rows_of(signature, run_shape.shapes)
        answers = {own: run(inputs, profile)}
        stated = signature.profiles[self._stated(profile)]
        others = [rows for rows in ladder.batch_sizes(signature, stated) if rows != own]
        for rows in others[:_MOST_WITNESSES] if own else ():
            with suppress(RunError):  # The model may refuse that size, or memory may be short.
                answers[rows] = self._in_batches(run, inputs, run_shape, rows)
            for earlier, outputs in answers.items():
                if earlier != rows and rows in answers and self._agree(outputs, answers[rows]):
                    return self._settle(run_shape, earlier, own, outputs)
        if len(answers) > 1:
            raise RunError(
                f"This TensorRT gives other answers at each of the batch sizes {list(answers)}, so "
                "none can be trusted. Send other sizes, or install TensorRT-RTX 1.6 or later."
            )
        return answers[own]

    def _stated(self, profile: int) -> int:
        """Returns the profile itself or, for one that was added for lone rows, its parent."""
        names = [one.name for one in self._signature.profiles]
        return names.index(names[profile])

    def _settle(self, run_shape: RunShape, rows: int, own: int, outputs: Arrays) -> Arrays:
        if rows != own:
            log.warning("Shapes %s are wrong, and run in batches of %d", run_shape.shapes, rows)
        self._right_rows[run_shape] = rows
        return outputs

    def _in_batches(self, run: Run, inputs: Arrays, run_shape: RunShape, rows: int) -> Arrays:
        signature = self._signature
        own = ladder.rows_of(signature, run_shape.shapes)
        if rows == own:
            return run(inputs, run_shape.profile)
        profile = self._stated(run_shape.profile)
        parts = [
            run(taken_rows(signature.inputs, inputs, rows, start), profile)
            for start in range(0, own, rows)
        ]
        joined = {
            spec.name: parts[0][spec.name]
            if spec.batch_axis is None
            else np.concatenate([part[spec.name] for part in parts], spec.batch_axis)
            for spec in signature.outputs
        }
        return taken_rows(signature.outputs, joined, own)

    def _agree(self, first: Arrays, second: Arrays) -> bool:
        assert self._verified is not None
        cases, verified = self._verified
        rules = {name: rule for name, rule in verified.rules.items() if rule.is_continuous}
        # A near tie can turn a choice, so choices count only where the model returns nothing else.
        rules = rules or dict(verified.rules)
        comparer = Comparer(rules, _MARGIN * verified.tolerance, [first])
        for name in rules.keys() & verified.scales.keys():
            comparer.scales[name] = max(comparer.scales[name], verified.scales[name])
        return comparer.first_flaw([Pair(first, second, largest_instability(cases))]) is None
