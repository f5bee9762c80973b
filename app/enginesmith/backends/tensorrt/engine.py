"""A TensorRT plan, loaded on device 0."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from enginesmith.backends.cuda import open_cuda
from enginesmith.backends.interface import (
    BackendConfig,
    Engine,
    Lane,
    LoadError,
    Occupancy,
    RunShape,
)
from enginesmith.backends.tensorrt.any_shape import AnyShape
from enginesmith.backends.tensorrt.context import Plan
from enginesmith.backends.tensorrt.edition import HAS_WRONG_SHAPES, ContextFactory, target, trt
from enginesmith.backends.tensorrt.lane import Room, TensorRTLane
from enginesmith.backends.tensorrt.messages import MESSAGES
from enginesmith.backends.tensorrt.plugins import load_plugins
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import FREE, Arrays

# Of weights, tensors and working memory together.
_TINY_BYTES = 2 * 2**20
# A run fills the GPU with this much working memory, and its copies do not matter if its tensors
# are this many times smaller.
_FULL_SCRATCH_BYTES, _FULL_SCRATCH_RATIO = 320 * 2**20, 16


class TensorRTEngine(Engine):
    is_on_gpu = True
    has_wrong_shapes = HAS_WRONG_SHAPES

    def __init__(self, path: Path, signature: Signature, config: BackendConfig) -> None:
        self._cuda = open_cuda(config.cuda)
        load_plugins(config.plugin_dir)
        data = path.read_bytes()
        self._plan_bytes = len(data)
        self._runtime = trt.Runtime(MESSAGES)
        engine = self._runtime.deserialize_cuda_engine(data)
        if engine is None:
            raise LoadError(f"TensorRT cannot load the engine: {MESSAGES.take_errors()}")
        runtime = target(self._cuda)
        self.shares_contexts = runtime.shares_contexts
        cache_name = f"{hashlib.sha256(data).hexdigest()}-{runtime.file_name}.cache"
        factory = ContextFactory(engine, config.cache_dir / "runtime" / cache_name)
        self._plan = Plan(engine, signature, factory, self._cuda)
        self._has_data_dependent_sizes = signature.has_data_dependent_sizes
        self._any_shape = AnyShape(self._plan)
        self._for_new_shapes = AnyShape(self._plan)
        self._rooms: dict[RunShape, Room] = {}
        self._lanes: list[TensorRTLane] = []

    def run(self, inputs: Arrays, profile: int) -> Arrays:
        return self._any_shape.run(inputs, profile)

    def run_new(self, inputs: Arrays, profile: int) -> Arrays:
        return self._for_new_shapes.run(inputs, profile)

    def lane_bytes(self, run_shape: RunShape) -> int | None:
        # Such a run cannot be captured, and would block the loop that other engines share.
        if self._has_data_dependent_sizes:
            return None
        # With shape tensors or data-dependent outputs, input shapes do not settle the work.
        bindings = (*self._plan.inputs, *self._plan.outputs)
        if any(binding.on_host or binding.spec.is_shape_tensor for binding in bindings):
            return None
        # The lanes' checks use the same contexts, and RTX keeps the memory of each that it makes.
        context = self._for_new_shapes.context(run_shape.profile)
        self._rooms[run_shape] = Room.measure(self._plan, context, run_shape)
        if any(FREE in shape for shape in context.output_shapes()):
            return None
        return self._rooms[run_shape].total

    def occupancy(self, run_shape: RunShape) -> Occupancy:
        room = self._rooms[run_shape]
        if self._plan_bytes + room.total <= _TINY_BYTES:
            return Occupancy.TINY
        is_full = room.scratch > max(_FULL_SCRATCH_BYTES, _FULL_SCRATCH_RATIO * sum(room.tensors))
        return Occupancy.FULL if is_full else Occupancy.PARTIAL

    def open_lane(self, run_shapes: Sequence[RunShape]) -> Lane:
        lane = TensorRTLane(
            self._plan, Room.covering([self._rooms[run_shape] for run_shape in run_shapes])
        )
        self._lanes.append(lane)
        return lane

    def free_plain_runs(self) -> None:
        self._any_shape.free()
        self._for_new_shapes.free()

    def device_bytes(self) -> int:
        lanes = sum(lane.device_bytes() for lane in self._lanes)
        buffers = self._any_shape.device_bytes() + self._for_new_shapes.device_bytes()
        return self._plan_bytes + buffers + lanes

    def save_cache(self) -> None:
        self._plan.factory.save_cache()

    def close(self) -> None:
        self._cuda.bind_thread()
        for lane in self._lanes:
            lane.close()
        self._plan.close()
        del self._runtime
        self._cuda.release()
