"""A TensorRT plan, loaded on device 0."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from enginesmith.backends.cuda import open_cuda
from enginesmith.backends.interface import (
    CONTEXT_BYTES,
    BackendConfig,
    Engine,
    Lane,
    LoadError,
    RunShape,
)
from enginesmith.backends.tensorrt.any_shape import AnyShape
from enginesmith.backends.tensorrt.context import Plan
from enginesmith.backends.tensorrt.edition import ContextFactory, target, trt
from enginesmith.backends.tensorrt.lane import Room, TensorRTLane
from enginesmith.backends.tensorrt.messages import MESSAGES
from enginesmith.backends.tensorrt.plugins import load_plugins
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import FREE, Arrays


class TensorRTEngine(Engine):
    is_on_gpu = True

    def __init__(self, path: Path, signature: Signature, config: BackendConfig) -> None:
        self._cuda = open_cuda(config.cuda)
        load_plugins(config.plugin_dir)
        data = path.read_bytes()
        self._plan_bytes = len(data)
        self._runtime = trt.Runtime(MESSAGES)
        engine = self._runtime.deserialize_cuda_engine(data)
        if engine is None:
            raise LoadError(f"TensorRT cannot load the engine: {MESSAGES.take_errors()}")
        cache_name = f"{hashlib.sha256(data).hexdigest()}-{target(self._cuda).file_name}.cache"
        factory = ContextFactory(engine, config.cache_dir / "runtime" / cache_name)
        self._plan = Plan(engine, signature, factory, self._cuda)
        self._any_shape = AnyShape(self._plan)
        self._for_new_shapes = AnyShape(self._plan)
        self._rooms: dict[RunShape, Room] = {}
        self._lanes: list[TensorRTLane] = []

    def run(self, inputs: Arrays, profile: int) -> Arrays:
        return self._any_shape.run(inputs, profile)

    def run_new(self, inputs: Arrays, profile: int) -> Arrays:
        return self._for_new_shapes.run(inputs, profile)

    def lane_bytes(self, run_shape: RunShape) -> int | None:
        # With shape tensors or data-dependent outputs, input shapes do not settle the work.
        bindings = (*self._plan.inputs, *self._plan.outputs)
        if any(binding.on_host or binding.spec.is_shape_tensor for binding in bindings):
            return None
        context = self._any_shape.context(run_shape.profile)
        self._rooms[run_shape] = Room.measure(self._plan, context, run_shape)
        if any(FREE in shape for shape in context.output_shapes()):
            return None
        return self._rooms[run_shape].total

    def open_lane(self, run_shapes: Sequence[RunShape]) -> Lane:
        lane = TensorRTLane(
            self._plan, Room.covering([self._rooms[run_shape] for run_shape in run_shapes])
        )
        self._lanes.append(lane)
        return lane

    def drop_plain_contexts(self) -> None:
        self._any_shape.drop_contexts()
        self._for_new_shapes.drop_contexts()

    def device_bytes(self) -> int:
        lanes = sum(lane.room.total + len(lane.run_shapes) * CONTEXT_BYTES for lane in self._lanes)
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
