"""One stream with a CUDA graph for each warm shape, all on one set of buffers."""

from collections.abc import Container, Sequence
from dataclasses import dataclass

import numpy as np

from enginesmith.backends.cuda.buffers import DeviceBuffer, pinned_bytes
from enginesmith.backends.cuda.graphs import Graph
from enginesmith.backends.interface import CONTEXT_BYTES, GRAPH_BYTES, Lane, NoRoom, RunShape
from enginesmith.backends.tensorrt.context import Binding, Context, Plan
from enginesmith.core.tensors import Array, Arrays, Shape

# Below this, gathering parts on the host and copying once beats a copy for each.
DIRECT_COPY_BYTES = 32 * 1024
# From here on, a call to CUDA takes less of this thread than to copy an output from cold memory.
DIRECT_OUTPUT_BYTES = 64 * 1024


@dataclass(frozen=True)
class Room:
    """The bytes that a shape needs: working memory, then each input and output."""

    scratch: int
    tensors: tuple[int, ...]

    @classmethod
    def measure(cls, plan: Plan, context: Context, run_shape: RunShape) -> "Room":
        context.set_shapes(run_shape.shapes)
        shapes = (*run_shape.shapes, *context.output_shapes())
        bindings = (*plan.inputs, *plan.outputs)
        sizes = tuple(binding.size(shape) for binding, shape in zip(bindings, shapes, strict=True))
        return cls(context.scratch_size(), sizes)

    @classmethod
    def covering(cls, rooms: Sequence["Room"]) -> "Room":
        tensors = zip(*(room.tensors for room in rooms), strict=True)
        return cls(max(room.scratch for room in rooms), tuple(map(max, tensors)))

    @property
    def total(self) -> int:
        return self.scratch + sum(self.tensors)


class _Slot:
    """A tensor's place on the device, and its pinned twin on the host."""

    def __init__(self, plan: Plan, binding: Binding, device: int, size: int) -> None:
        self.binding = binding
        self.name, self.dtype = binding.spec.name, binding.spec.dtype
        self.device = device
        self._memory = pinned_bytes(plan.cuda, size)
        self.host: int = self._memory.ctypes.data

    def view(self, shape: Shape) -> Array:
        return np.ndarray(shape, self.binding.dtype, self._memory)


def _with_views(slots: list[_Slot], shapes: Sequence[Shape]) -> list[tuple[_Slot, Array]]:
    return [(slot, slot.view(shape)) for slot, shape in zip(slots, shapes, strict=True)]


@dataclass
class _WarmShape:
    context: Context
    # Each slot, with its pinned memory in this shape.
    inputs: list[tuple[_Slot, Array]]
    outputs: list[tuple[_Slot, Array]]
    graph: Graph | None = None


class TensorRTLane(Lane):
    def __init__(self, plan: Plan, room: Room) -> None:
        self._plan = plan
        self._cuda = plan.cuda
        self.stream = self._last_stream = plan.cuda.create_stream()
        self._urgent_stream = plan.cuda.create_stream(urgent=True)
        self.room = room
        self._warm: dict[RunShape, _WarmShape] = {}
        # By profile.
        self._shared_contexts: dict[int, Context] = {}
        self._scratch = DeviceBuffer(plan.cuda)
        self._tensors = [DeviceBuffer(plan.cuda) for _ in room.tensors]
        try:
            self._scratch.reserve(room.scratch)
            addresses = list(map(DeviceBuffer.reserve, self._tensors, room.tensors))
        except MemoryError:
            self.close()
            raise
        places = zip((*plan.inputs, *plan.outputs), addresses, room.tensors, strict=True)
        slots = [_Slot(plan, *place) for place in places]
        self._inputs, self._outputs = slots[: len(plan.inputs)], slots[len(plan.inputs) :]
        self._results: list[tuple[_Slot, Array]] = []
        self._result_bytes = 0

    @property
    def run_shapes(self) -> dict[RunShape, _WarmShape]:
        return self._warm

    def device_bytes(self) -> int:
        shapes = list(self._warm.values())
        contexts = len({warm.context for warm in shapes})
        return self.room.total + contexts * CONTEXT_BYTES + (len(shapes) - contexts) * GRAPH_BYTES

    def warm(self, run_shape: RunShape, inputs: Arrays, shares_context: bool = False) -> Arrays:
        self._cuda.bind_thread()
        # It is shared again only if this gives a graph. A failure may spoil it, and a shape with
        # no graph needs it to stay as it is.
        context = self._shared_contexts.pop(run_shape.profile, None) if shares_context else None
        context = context or Context(self._plan, run_shape.profile, self.stream)
        if Room.covering([self.room, Room.measure(self._plan, context, run_shape)]) != self.room:
            raise NoRoom("the lane has no room for these shapes")
        context.set_scratch(self._scratch)
        for slot in (*self._inputs, *self._outputs):
            context.bind(slot.binding, slot.device)
        warm = _WarmShape(
            context,
            _with_views(self._inputs, run_shape.shapes),
            _with_views(self._outputs, context.output_shapes()),
        )
        pinned = {slot.name: staging for slot, staging in warm.inputs}
        for name, staging in pinned.items():
            staging[...] = inputs[name]
        self._enqueue(warm, [pinned])
        self._cuda.wait(self.stream)
        warm.graph = context.capture()
        self._enqueue(warm, [pinned])
        self._cuda.wait(self.stream)
        self._warm[run_shape] = warm
        if shares_context and warm.graph:
            self._shared_contexts[run_shape.profile] = context
        return pinned

    def has_graph(self, run_shape: RunShape) -> bool:
        return self._warm[run_shape].graph is not None

    def forget(self, run_shape: RunShape) -> None:
        if (warm := self._warm.pop(run_shape, None)) and warm.graph:
            warm.graph.destroy()

    def close(self) -> None:
        for run_shape in list(self._warm):
            self.forget(run_shape)
        self._shared_contexts.clear()
        for buffer in (self._scratch, *self._tensors):
            buffer.free()
        self.room = Room(0, ())

    def start(
        self,
        run_shape: RunShape,
        parts: Sequence[Arrays],
        wanted: Container[str] | None = None,
        urgent: bool = False,
    ) -> None:
        self._enqueue(self._warm[run_shape], parts, wanted, urgent)

    def done(self) -> bool:
        return self._cuda.idle(self._last_stream)

    def outputs(self) -> Arrays:
        return {slot.name: result.astype(slot.dtype, copy=False) for slot, result in self._results}

    def copies_on_device(self, requests: int) -> bool:
        return self._result_bytes >= requests * DIRECT_OUTPUT_BYTES

    def copy(self, place: Array, part: Array) -> None:
        if part.nbytes >= DIRECT_OUTPUT_BYTES and part.flags.c_contiguous:
            address = part.ctypes.data
            for slot, result in self._results:
                if 0 <= (offset := address - slot.host) < result.nbytes:
                    source = slot.device + offset
                    self._cuda.download(place.ctypes.data, source, part.nbytes, self._last_stream)
                    return
        place[...] = part

    def _enqueue(
        self,
        warm: _WarmShape,
        parts: Sequence[Arrays],
        wanted: Container[str] | None = None,
        urgent: bool = False,
    ) -> None:
        # A graph takes the priority of the stream that launches it. A context keeps its own stream.
        stream = self._last_stream = self._urgent_stream if urgent and warm.graph else self.stream
        for slot, staging in warm.inputs:
            self._upload(slot, staging, [part[slot.name] for part in parts], stream)
        if warm.graph is None:
            warm.context.enqueue()
        else:
            warm.graph.launch(stream)
        self._results = [one for one in warm.outputs if wanted is None or one[0].name in wanted]
        self._result_bytes = sum(result.nbytes for _, result in self._results)
        for slot, result in self._results:
            if result.nbytes:
                self._cuda.download(slot.host, slot.device, result.nbytes, stream)

    def _upload(self, slot: _Slot, staging: Array, arrays: list[Array], stream: int) -> None:
        first = arrays[0]
        if first.nbytes >= DIRECT_COPY_BYTES and first.dtype == staging.dtype:
            device = slot.device
            for array in arrays:
                self._cuda.upload(device, array.ctypes.data, array.nbytes, stream)
                device += array.nbytes
            return
        if len(arrays) == 1 and first.shape == staging.shape:
            staging[...] = first
        else:
            staging = staging[: sum(map(len, arrays))]
            np.concatenate(arrays, out=staging, casting="unsafe")
        if staging.nbytes:
            self._cuda.upload(slot.device, slot.host, staging.nbytes, stream)
