"""The real scheduler, engine and lanes on a fake CUDA. Tests need the fixture `fake_graphs`."""

import math
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np

from enginesmith.backends import ladder
from enginesmith.backends.interface import CONTEXT_BYTES, BackendConfig, RunError
from enginesmith.core.profiles import Profile, Range
from enginesmith.core.signature import Signature
from enginesmith.core.targets import Target
from enginesmith.core.tensors import TensorSpec
from enginesmith.ipc.runner_messages import Request
from enginesmith.runner.gpu_scheduler import GpuScheduler
from enginesmith.runner.stacking import Outlet
from enginesmith.runner.warmup import WarmLadder
from tests.runner.fake_cuda import FakeCuda, NativeEngine
from tests.support.packages import require

# Enough for a lane's inputs and outputs.
TENSOR_BYTES = 2**20
# Too much for a tiny engine.
PLAN = bytes(2 * 2**20)


def signature(rows=(1, 8, 32), widths=(2, 4, 64)):
    inputs, outputs = ([TensorSpec(name, "FP32", (-1, -1))] for name in "xy")
    profile = Profile("default", {"x": Range(*zip(rows, widths, strict=True))})
    return Signature(inputs, outputs, [profile], batchable=True)


class StandInEngine:
    """The real TensorRTEngine on a fake CUDA, and a record of what it runs."""

    def __init__(
        self,
        has_lanes=True,
        wrong=(),
        unwarmable=(),
        seconds=lambda shape: 0.001,
        checks_inputs=False,
        buffer_bytes=0,
        context_bytes=0,
        capacity=math.inf,
        row_bytes=0,
        plan=PLAN,
        shares_contexts=False,
        wrong_shapes=(),
    ):
        """`wrong` lists a lane's index and a shape at which that lane gives a wrong answer.

        `wrong_shapes` are wrong wherever they run.
        Working memory is `buffer_bytes`, and `row_bytes` for each row.
        """
        self._plan, self._edition = plan, "tensorrt-rtx" if shares_contexts else "tensorrt"
        self.wrong, self.unwarmable, self.seconds = wrong, unwarmable, seconds
        self.wrong_shapes = wrong_shapes
        self.lanes, self.runs, self.compiled = [], [], set()
        self.may_compile = threading.Event()
        self.may_compile.set()
        self.buffer_bytes, self.cuda = buffer_bytes, FakeCuda(capacity)
        self.cuda.context_bytes = context_bytes
        self.native = NativeEngine(
            self.cuda,
            self._on_run,
            lambda shape: buffer_bytes + row_bytes * shape[0],
            not has_lanes,
            checks_inputs,
        )

    def load(self, described):
        module = require("enginesmith.backends.tensorrt.engine")
        with (
            patch.multiple(
                module,
                open_cuda=lambda _: self.cuda,
                trt=SimpleNamespace(Runtime=lambda _: self.native),
                ContextFactory=lambda native, _: native,
            ),
            patch.object(module, "target", lambda _: Target(self._edition, "1")),
        ):
            file = SimpleNamespace(read_bytes=lambda: self._plan)
            engine = module.TensorRTEngine(file, described, BackendConfig(Path()))
        engine.has_wrong_shapes = bool(self.wrong_shapes)
        self.lanes = engine._lanes
        return engine

    def _on_run(self, stream, y):
        lanes = [index for index, lane in enumerate(self.lanes) if lane.stream is stream]
        if lanes and (lanes[0], y.shape) in self.wrong:
            y[-1, -1] += 1
        if y.shape in self.wrong_shapes:
            y[-1] += 9 * len(y)
        if not lanes and y.shape not in self.compiled:
            assert self.may_compile.wait(60)
            self.compiled.add(y.shape)
        self.runs.append(("lane" if lanes else "plain", y.shape))


class TimedLadder(WarmLadder):
    """Takes its timings from the stand-in, so that no test depends on a clock."""

    def __init__(self, stand_in, *arguments):
        super().__init__(*arguments)
        self._stand_in = stand_in

    def warm(self, lane, run_shape, inputs, shares_context=False):
        if run_shape.shapes[0] in self._stand_in.unwarmable:
            raise RunError("the model does not take that size")
        lane.warm(run_shape, inputs, shares_context)
        return self._stand_in.seconds(run_shape.shapes[0])


class Runner:
    """A scheduler whose loop the test turns."""

    def __init__(self, engine, described=None, room=100, reference=None):
        """`room` is the number of shapes that the ladder can hold, if contexts are as planned."""
        described = described or signature()
        self.engine, self.answers, self.sent = engine, {}, 0
        loaded, cuda = engine.load(described), engine.cuda
        measure = cuda.used if cuda.context_bytes else lambda: None
        cap = ladder.LANES * (room * CONTEXT_BYTES + engine.buffer_bytes + TENSOR_BYTES)
        self.warm = TimedLadder(engine, loaded, described, cap, reference, measure)
        self.warm.fill()
        engine.runs.clear()
        self.woken = threading.Event()
        self.shared = np.zeros(1024, np.uint8)
        self.journal, outlet = [], Outlet(self.shared, 2**20)
        self.scheduler = GpuScheduler(
            loaded, described, outlet, self.journal.append, self.woken.set, self.warm
        )

    def take(self, answer):
        assert self.answers.setdefault(answer.id, answer) is answer

    def send(self, value, width=4, rows=1, room=None, priority=1):
        self.sent += 1
        shapes = ((rows, width),)
        request = Request(self.sent, shapes, (), ("y",), None, priority, self.sent, math.inf)
        request.room = room
        self.scheduler.add(request, {"x": np.full((rows, width), value, np.float32)}, self.take)
        return self.sent

    def until(self, condition):
        while True:
            self.woken.clear()
            is_busy = self.scheduler.advance()
            if condition():
                return
            assert is_busy or self.woken.wait(60)

    def values(self, *numbers):
        self.until(lambda: all(number in self.answers for number in numbers))
        return [np.frombuffer(self.answers[n].data[0], np.float32)[-1] for n in numbers]

    def ask(self, value, width=4, rows=1):
        """One request alone, and all that it sets off."""
        (answer,) = self.values(self.send(value, width, rows))
        self.until(self.scheduler.is_idle)
        return answer

    def warm_shapes(self):
        return sorted(run_shape.shapes[0] for run_shape in self.warm.seconds)
