"""ONNX Runtime in a process of its own, so that a crash, a hang or a huge shape costs one run."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from enginesmith.backends.interface import LoadError, RunError
from enginesmith.core.tensor_bytes import from_bytes, to_bytes
from enginesmith.core.tensors import DATATYPES, DTYPES, Arrays, Shape
from enginesmith.system.children import Child, ChildEnded
from enginesmith.system.processes import HUGE_PAGES, environment_without_secrets

RUN_SECONDS = 180.0
_GRACE_SECONDS = 20.0
# The exit status of a child that could not stop a run in any other way.
RAN_AWAY = 75
# On top of what the weights take.
RUN_BYTES = 6 * 2**30
_COPIES_OF_WEIGHTS = 6
# A newer opset mostly adds types, and a reference is better than none.
_ENVIRONMENT = {"ALLOW_RELEASED_ONNX_OPSET_ONLY": "0"}


class Exhausted(RunError):
    """The run crashed, or passed its limit of time or memory. Its inputs may have been valid."""


class TimedOut(Exhausted):
    pass


# By name: each array's type, shape and bytes.
Packed = dict[str, tuple[str, Shape, bytearray]]


def pack(arrays: Arrays) -> Packed:
    return {n: (DATATYPES[a.dtype], a.shape, bytearray(to_bytes(a))) for n, a in arrays.items()}


def unpack(packed: Packed) -> Arrays:
    return {n: from_bytes(shape, DTYPES[kind], data) for n, (kind, shape, data) in packed.items()}


@dataclass(frozen=True)
class ReferenceRun:
    model: Path
    memory_bytes: int
    seconds: float
    # None only loads the model.
    inputs: Packed | None
    # Unlike `seconds`, this does not run out sooner on a busy host.
    cpu_seconds: float | None = None


@dataclass(frozen=True)
class ReferenceResult:
    outputs: Packed = field(default_factory=dict)
    error: str | None = None
    passed_limit: Literal["memory", "time"] | None = None


@dataclass(frozen=True)
class FixedBatch:
    """Holds the one batch size that a model runs at, and the inputs that have it."""

    size: int
    inputs: Sequence[str]


class Reference:
    def __init__(self) -> None:
        self.model_bytes = 0
        self._child: Child | None = None
        self._connect()  # It imports ONNX Runtime while this process reads the model.

    def load(self, model: Path) -> None:
        self._ask(model, None)

    def run(
        self,
        model: Path,
        inputs: Arrays,
        rows: FixedBatch | None = None,
        seconds: float | None = None,
        cpu_seconds: float | None = None,
    ) -> Arrays:
        """Runs the model on ONNX Runtime.

        With `rows`, it runs that many at a time and joins the results.
        """
        if rows is None or (count := len(inputs[rows.inputs[0]])) in (0, rows.size):
            return self._ask(model, inputs, seconds, cpu_seconds)
        parts = []
        for start in range(0, count, rows.size):
            picked = range(start, start + rows.size)
            part = {name: inputs[name].take(picked, 0, mode="wrap") for name in rows.inputs}
            parts.append(self._ask(model, inputs | part, seconds, cpu_seconds))
        return {name: _join(name, parts, rows.size, count) for name in parts[0]}

    def close(self) -> None:
        """Frees its memory. A later run starts it again."""
        if self._child:
            self._child.close()
            self._child = None

    def _connect(self) -> Child:
        if self._child is None:
            module = "enginesmith.doctor.proofs.reference_child"
            environment = environment_without_secrets() | _ENVIRONMENT | HUGE_PAGES
            self._child = Child(module, None, ReferenceResult, environment)
        return self._child

    def _ask(
        self,
        model: Path,
        inputs: Arrays | None,
        seconds: float | None = None,
        cpu_seconds: float | None = None,
    ) -> Arrays:
        child = self._connect()
        memory = RUN_BYTES + _COPIES_OF_WEIGHTS * self.model_bytes
        seconds = min(seconds or RUN_SECONDS, RUN_SECONDS)
        timed_out = TimedOut(
            f"ONNX Runtime was stopped after {min(seconds, cpu_seconds or seconds):.3g} seconds"
        )
        # The child stops itself between two nodes, so this limit is for one that never ends.
        patience = min(seconds + _GRACE_SECONDS, RUN_SECONDS)
        try:
            packed = None if inputs is None else pack(inputs)
            run = ReferenceRun(model, memory, seconds, packed, cpu_seconds)
            child.send(run, patience)
            result: ReferenceResult = child.receive(patience)
        except TimeoutError:
            self.close()
            raise timed_out from None
        except ChildEnded as ended:
            self.close()
            if ended.status == RAN_AWAY:
                raise timed_out from None
            if inputs is None and ended.status > 0:
                # No model makes it exit like this, so builds must not go on unverified.
                raise LoadError("ONNX Runtime does not start; see the build's log.") from None
            raise Exhausted(f"ONNX Runtime {ended}") from None
        if result.passed_limit == "time":
            raise timed_out
        if result.passed_limit == "memory":
            raise Exhausted(f"ONNX Runtime needed more than {memory // 2**20} MiB of memory")
        if result.error is not None:
            raise RunError(result.error)
        return unpack(result.outputs)


def _join(name: str, parts: list[Arrays], size: int, count: int) -> np.typing.NDArray[np.generic]:
    first = parts[0][name]
    if any(part[name].shape != first.shape for part in parts) or first.shape[:1] != (size,):
        raise RunError(f"output '{name}' has the shape {list(first.shape)}, not a row per input")
    return np.concatenate([part[name] for part in parts])[:count]
