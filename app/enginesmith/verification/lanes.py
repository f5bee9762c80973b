"""Checks the lanes that traffic runs on: their own contexts, graphs and shared memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from enginesmith.backends import ladder
from enginesmith.backends.interface import Engine, Lane, RunShape
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import Array, Arrays, Shape, TensorSpec, is_float
from enginesmith.verification.cases import Case, case_for, read_cases, taken_rows
from enginesmith.verification.comparison import Comparer, Pair, Rule
from enginesmith.verification.engine import compare_repeated
from enginesmith.verification.new_shapes import CheckedShapes

# Between a lane and a plain run of one engine, which have the same kernels.
_OWN_TOLERANCE = 0.01


class LaneMismatch(Exception):
    pass


@dataclass(frozen=True)
class Expected:
    case: Case
    comparer: Comparer
    source: str


class LaneCheck:
    def __init__(self, engine: Engine, signature: Signature, reference: Path | None) -> None:
        self._signature = signature
        self._stored = read_cases(reference, signature) if reference else None
        # Runs off the lanes.
        self.plain = CheckedShapes(engine, signature, self._stored)

    def inputs(self, run_shape: RunShape) -> Arrays:
        if case := self._stored_case(run_shape):
            return self._repeated(case, run_shape)
        generator = np.random.default_rng(0)
        pairs = zip(self._signature.inputs, run_shape.shapes, strict=True)
        return {spec.name: _plain(spec, shape, generator) for spec, shape in pairs}

    def expect(self, run_shape: RunShape, inputs: Arrays | None = None) -> Expected:
        """The engine's own plain run of `inputs` or, where it has them, ONNX Runtime's answers."""
        if inputs is None and self._stored and (case := self._stored_case(run_shape)):
            return Expected(case, self._stored[1], "ONNX Runtime")
        inputs = inputs or self.inputs(run_shape)
        outputs, again = (self.plain.run_new(inputs, run_shape.profile) for _ in range(2))
        rules = {
            s.name: Rule("close" if is_float(s.dtype) else "jumpy") for s in self._signature.outputs
        }
        comparer = Comparer(rules, _OWN_TOLERANCE, [outputs])
        for name in rules:
            if comparer.compare(name, [Pair(outputs, again)]).flaw:
                rules[name] = Rule("random")
        return Expected(Case(inputs, outputs), comparer, "a plain run")

    def compare(self, lanes: Sequence[Lane], run_shape: RunShape, expected: Expected) -> None:
        """They run at the same time, as under load. Raises LaneMismatch."""
        inputs = self._repeated(expected.case, run_shape)
        for lane in lanes:
            lane.start(run_shape, [inputs])
        while not all(lane.done() for lane in lanes):
            pass
        for lane in lanes:
            for _, found in compare_repeated(
                self._signature, expected.comparer, expected.case, run_shape, lane.outputs()
            ):
                if found.flaw:
                    raise LaneMismatch(f"A CUDA graph differs from {expected.source} {found.flaw}.")

    def _stored_case(self, run_shape: RunShape) -> Case | None:
        return case_for(self._signature, self._stored[0], run_shape) if self._stored else None

    def _repeated(self, case: Case, run_shape: RunShape) -> Arrays:
        if not self._signature.batchable:
            return case.inputs
        rows = ladder.rows_of(self._signature, run_shape.shapes)
        return taken_rows(self._signature.inputs, case.inputs, rows)


def _plain(spec: TensorSpec, shape: Shape, generator: np.random.Generator) -> Array:
    """Valid as a mask, as an index, and as a divisor."""
    if spec.bounds:
        return generator.integers(0, spec.bounds[1], shape, spec.dtype, endpoint=True)
    if is_float(spec.dtype):
        return np.asarray(generator.uniform(0.5, 1, shape)).astype(spec.dtype)
    return np.ones(shape, spec.dtype)
