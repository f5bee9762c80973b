"""An engine that computes y = 2x with numpy, for the scheduler's logic. It is no GPU run."""

import math
import threading

import numpy as np

from enginesmith.backends import ladder
from enginesmith.backends.interface import CONTEXT_BYTES, Engine, Lane, RunError
from enginesmith.core.profiles import Profile, Range
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import TensorSpec
from enginesmith.ipc.runner_messages import Request
from enginesmith.runner.gpu_scheduler import GpuScheduler
from enginesmith.runner.stacking import Outlet
from enginesmith.runner.warmup import WarmLadder

POISON, HUGE = -1, -2


def signature(rows=(1, 8, 32), widths=(2, 4, 64)):
    inputs, outputs = ([TensorSpec(name, "FP32", (-1, -1))] for name in "xy")
    profile = Profile("default", {"x": Range(*zip(rows, widths, strict=True))})
    return Signature(inputs, outputs, [profile], batchable=True)


def doubled(x):
    if (x == POISON).any():
        raise RunError("poisoned")
    if (x == HUGE).any():
        raise MemoryError("the GPU is out of memory")
    return {"y": 2 * x}


class StandInLane(Lane):
    def __init__(self, engine):
        self.engine, self.shapes, self.is_held, self.copies = engine, set(), False, []

    def warm(self, run_shape, inputs):
        if run_shape.shapes[0] in self.engine.unwarmable:
            raise RunError("no room")
        self.shapes.add(run_shape)
        return inputs

    def forget(self, run_shape):
        self.shapes.discard(run_shape)

    def start(self, run_shape, parts, wanted=None, urgent=False):
        assert run_shape in self.shapes
        assert not self.is_held
        assert not self.copies
        (shape,), rows = run_shape.shapes, np.concatenate([part["x"] for part in parts])
        x = np.full(shape, np.nan, np.float32)
        x[: len(rows)] = rows
        self.result = doubled(x)
        if (self.engine.lanes.index(self), shape) in self.engine.wrong:
            self.result["y"][-1, -1] += 1
        self.engine.runs.append(("lane", shape))
        self.is_held, self.is_urgent = self.engine.holds_lanes, urgent

    def copy(self, place, part):
        self.copies.append((place, part))

    def done(self):
        """One copy ends each time that it is asked."""
        if self.copies:
            np.copyto(*self.copies.pop())
            return False
        return not self.is_held

    def outputs(self):
        return self.result


class StandInEngine(Engine):
    is_on_gpu, buffer_bytes = True, 1

    def __init__(self, has_lanes=True, wrong=(), unwarmable=(), seconds=lambda shape: 0.001):
        """`wrong` lists a lane's index and a shape at which that lane gives a wrong answer."""
        self.has_lanes, self.wrong, self.unwarmable = has_lanes, wrong, unwarmable
        self.lanes, self.runs, self.compiled = [], [], set()
        self.holds_lanes, self.seconds = False, seconds
        self.may_compile = threading.Event()
        self.may_compile.set()

    def run(self, inputs, profile):
        shape = inputs["x"].shape
        if shape not in self.compiled:
            assert self.may_compile.wait(60)
            self.compiled.add(shape)
        self.runs.append(("plain", shape))
        return doubled(inputs["x"])

    def lane_bytes(self, run_shape):
        return self.buffer_bytes if self.has_lanes else None

    def open_lane(self, run_shapes):
        self.lanes.append(StandInLane(self))
        return self.lanes[-1]


class TimedLadder(WarmLadder):
    def warm(self, lane, run_shape, inputs):
        lane.warm(run_shape, inputs)
        return lane.engine.seconds(run_shape.shapes[0])


class Runner:
    """A scheduler whose loop the test turns."""

    def __init__(self, engine, described=None, room=100, reference=None, context_bytes=None):
        """`room` is the number of shapes that the ladder can hold, if contexts are as planned."""
        described = described or signature()
        self.engine, self.answers, self.sent = engine, {}, 0

        def measure():
            lanes = engine.lanes if context_bytes else ()
            return sum(engine.buffer_bytes + context_bytes * len(lane.shapes) for lane in lanes)

        cap = ladder.LANES * (room * CONTEXT_BYTES + engine.buffer_bytes)
        self.warm = TimedLadder(engine, described, cap, reference, measure)
        self.warm.fill()
        engine.runs.clear()
        self.woken = threading.Event()
        self.shared = np.zeros(1024, np.uint8)
        self.journal, outlet = [], Outlet(self.shared, 2**20)
        self.scheduler = GpuScheduler(
            engine, described, outlet, self.journal.append, self.woken.set, self.warm
        )

    def take(self, answer):
        assert self.answers.setdefault(answer.id, answer) is answer

    def send(self, value, width=4, rows=1, room=None):
        self.sent += 1
        request = Request(self.sent, ((rows, width),), (), ("y",), None, 1, self.sent, math.inf)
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
