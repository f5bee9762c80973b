"""An engine's inputs and outputs, and an execution context on one of its profiles."""

import logging
import math
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakSet

import numpy as np

from enginesmith.backends.cuda.buffers import DeviceBuffer
from enginesmith.backends.cuda.graphs import Graph, NotCaptured
from enginesmith.backends.cuda.interface import Cuda
from enginesmith.backends.interface import LEAST_FREE_BYTES, LoadError, OutOfMemory, run_error
from enginesmith.backends.tensorrt.edition import (
    DEPENDENT_LAUNCH_IS_SAFE,
    ContextFactory,
    trt,
)
from enginesmith.backends.tensorrt.messages import MESSAGES
from enginesmith.backends.tensorrt.naming import datatype_of, graph_name
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import DTYPES, Array, Shape, TensorSpec

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Binding:
    """One tensor: `spec` as clients see it, the rest as the engine does."""

    spec: TensorSpec
    name: str
    dtype: np.dtype[Any]
    on_host: bool

    def size(self, shape: Shape) -> int:
        return math.prod(shape) * self.dtype.itemsize


class _SilentProfiler(trt.IProfiler):  # type: ignore[misc]
    """Makes TensorRT record an event between two kernels, which then cannot overlap."""

    def report_layer_time(self, layer_name: str, ms: float) -> None:
        pass


_SILENT_PROFILER = _SilentProfiler()


class Plan:
    """A deserialized engine, matched to its signature."""

    def __init__(self, engine: Any, signature: Signature, factory: ContextFactory, cuda: Cuda):
        self.engine = engine
        self.factory = factory
        self.branches_on_data = signature.branches_on_data
        self.cuda = cuda
        self.contexts: WeakSet[Context] = WeakSet()
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        outputs = {n: n for n in names if engine.get_tensor_mode(n) == trt.TensorIOMode.OUTPUT}
        inputs = {graph_name(name, outputs): name for name in names if name not in outputs}
        self.inputs = _bind(engine, signature.inputs, inputs)
        self.outputs = _bind(engine, signature.outputs, outputs)

    def close(self) -> None:
        """Frees the contexts, and then the engine.

        TensorRT's objects may crash when they are freed in Python's order.
        """
        for context in self.contexts:
            context.native = None
        self.factory.close()
        del self.engine


class Context:
    def __init__(self, plan: Plan, profile: int, stream: int) -> None:
        self._plan = plan
        self._profile = profile
        self._stream = stream
        self._settings: dict[str, object] = {}
        # Whether it has run since its settings last changed.
        self._is_set_up = False
        self._is_capturable: bool | None = None
        self.native = plan.factory.create()
        plan.contexts.add(self)
        if self.native is None:
            reason = f"no execution context: {MESSAGES.take_errors()}"
            memory = plan.cuda.free_and_total()
            is_full = memory and memory[0] < LEAST_FREE_BYTES
            raise OutOfMemory(reason) if is_full else run_error(reason)
        if profile:
            self._require(self.native.set_optimization_profile_async(profile, stream))

    def set_shapes(self, shapes: tuple[Shape, ...]) -> None:
        self._note("shapes", shapes)
        for binding, shape in zip(self._plan.inputs, shapes, strict=True):
            self._require(self.native.set_input_shape(binding.name, shape))

    def bind(self, binding: Binding, address: int) -> None:
        if not binding.on_host:
            self._note(f"address of {binding.name}", address)
        self._require(self.native.set_tensor_address(binding.name, address))

    def bind_values(self, binding: Binding, array: Array) -> None:
        """Binds an input on the host, whose values set shapes."""
        self._note(f"values of {binding.name}", array.tobytes())
        self.bind(binding, array.ctypes.data)

    def set_scratch(self, scratch: DeviceBuffer) -> None:
        self._note("scratch", (scratch.address, scratch.size))
        self.native.set_device_memory(scratch.address, scratch.size)

    def output_shapes(self) -> list[Shape]:
        """Returns the outputs' shapes for the inputs that are set.

        An output whose size depends on the data still shows -1.
        """
        try:
            self._require(not self.native.infer_shapes())
            return [tuple(self.native.get_tensor_shape(out.name)) for out in self._plan.outputs]
        except (RuntimeError, ValueError):
            raise run_error(MESSAGES.take_errors()) from None

    def scratch_size(self) -> int:
        if self._plan.branches_on_data:
            # Asked about one shape of such a graph, RTX can fail, and spoil the context too.
            return int(self._plan.engine.get_device_memory_size_for_profile_v2(self._profile))
        # It gives 0 for a failure, and also for shapes that need no memory. Only the log differs.
        MESSAGES.take_errors()
        size = int(self.native.update_device_memory_size_for_shapes())
        self._require(size > 0 or not MESSAGES.has_errors_to_take())
        return size

    def enqueue(self) -> None:
        if not self.native.execute_async_v3(self._stream):
            reason = MESSAGES.take_errors()
            self._plan.cuda.wait(self._stream)  # Tells a dead device from a bad request.
            raise run_error(reason)
        self._is_set_up = True

    def capture(self) -> Graph | None:
        """Captures a run as a graph. The inputs must be valid, as they may be run.

        If it cannot, the context's plain runs are kept in order from then on.
        """
        if not self._is_set_up:
            self.enqueue()  # New settings compile and allocate, which a capture does not allow.
            self._plan.cuda.wait(self._stream)
        enqueue = partial(self.native.execute_async_v3, self._stream)
        try:
            return Graph(self._stream, enqueue, DEPENDENT_LAUNCH_IS_SAFE)
        except NotCaptured as error:
            shapes = self._settings["shapes"]
            log.warning(
                "Shapes %s run with no graph (%s): %s", shapes, error, MESSAGES.take_errors()
            )
            if not DEPENDENT_LAUNCH_IS_SAFE:
                self.native.profiler = _SILENT_PROFILER
                self.native.enqueue_emits_profile = False  # Or each run would block until it ends.
            return None

    def enqueue_in_order(self) -> None:
        """Enqueues one run. Where dependent launch is unsafe, a graph is the quickest cure."""
        if DEPENDENT_LAUNCH_IS_SAFE or self._is_capturable is False:
            self.enqueue()
        elif graph := self.capture():
            self._is_capturable = True
            try:
                graph.launch(self._stream)
            finally:
                graph.destroy()
        else:
            self.enqueue()
            # If a capture has ever worked, the next run tries again.
            self._is_capturable = bool(self._is_capturable)

    def _note(self, setting: str, value: object) -> None:
        self._is_set_up &= self._settings.get(setting) == value
        self._settings[setting] = value

    def _require(self, succeeded: bool) -> None:
        if not succeeded:
            raise run_error(MESSAGES.take_errors())


def _bind(engine: Any, specs: list[TensorSpec], names: dict[str, str]) -> list[Binding]:
    if set(names) != {spec.name for spec in specs}:
        expected = sorted(spec.name for spec in specs)
        raise LoadError(f"The engine has the tensors {sorted(names)}, not {expected}.")
    bindings = []
    for spec in specs:
        name = names[spec.name]
        dtype = DTYPES[datatype_of(engine.get_tensor_dtype(name)) or spec.datatype]
        on_host = engine.get_tensor_location(name) == trt.TensorLocation.HOST
        bindings.append(Binding(spec, name, dtype, on_host))
    return bindings
