"""The order of work on a device, against an engine whose runs end when the test says."""

import math
import time
from threading import Event

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from enginesmith.backends.interface import Engine, Lane, Rung
from enginesmith.profiles import Profile, Range
from enginesmith.serving.dispatcher import Dispatcher
from enginesmith.serving.runner_messages import Reply, Request
from enginesmith.serving.warming import WarmLadder
from enginesmith.signature import Signature
from enginesmith.tensors import TensorSpec
from tests.support.service import eventually

PROFILES = [
    Profile("wide", {"x": Range((1, 4), (2, 4), (4, 6))}),
    Profile("wide", {"x": Range((1, 4), (1, 4), (1, 4))}, added=True),
    Profile("fixed", {"x": Range((1, 9), (1, 9), (1, 9))}),
    Profile("cold", {"x": Range((1, 10), (1, 10), (1, 10))}),
]
SIGNATURE = Signature(*([TensorSpec(name, "FP32", (-1, -1))] for name in "xy"), PROFILES, True)
WIDE, LONE, FIXED, COLD = range(4)


class EchoLane(Lane):
    def __init__(self, engine):
        self.engine = engine

    def warm(self, rung, inputs):
        pass

    def start(self, rung, parts, wanted=None):
        self.rows = np.concatenate([part["x"] for part in parts])
        self.ended = self.engine.begin(rung.profile)

    def done(self):
        return self.ended.is_set()

    def outputs(self):
        return {"y": self.rows}


class Echo(Engine):
    def __init__(self):
        self.running = {}
        # The profiles that were running at each start, the new one last.
        self.starts = []

    def begin(self, profile):
        self.running[ended := Event()] = profile
        self.starts.append(list(self.running.values()))
        return ended

    def end_oldest(self):
        for ended in list(self.running)[:1]:
            del self.running[ended]
            ended.set()

    def run(self, inputs, profile):
        assert self.begin(profile).wait(30)
        return {"y": inputs["x"]}

    def runs_alone(self, profile):
        return profile is not PROFILES[WIDE]


class Device:
    def __init__(self):
        self.engine, self.asked, self.answers = Echo(), [], {}
        # With no room, no shape joins this ladder.
        warm = WarmLadder(self.engine, SIGNATURE, cap=0)
        warm.lanes = [EchoLane(self.engine), EchoLane(self.engine)]
        shapes = [(WIDE, (2, 4)), (WIDE, (4, 4)), (LONE, (1, 4)), (FIXED, (1, 9))]
        warm.seconds = {Rung(profile, (shape,)): 1.0 for profile, shape in shapes}
        self.dispatcher = Dispatcher(self.engine, SIGNATURE, warm, self.hear, lambda: None)

    def hear(self, job, answer):
        self.answers[answer.id] = answer

    def ask(self, length, deadline=math.inf):
        number = len(self.asked)
        self.asked.append(x := np.full((1, length), number, np.float32))
        request = Request(number, (x.shape,), (), ("y",), None, 1, number, deadline)
        self.dispatcher.add(request, {"x": x}, None)
        self.dispatcher.advance()

    def end_oldest(self):
        self.engine.end_oldest()
        return self.dispatcher.advance()

    def drain(self):
        for _ in range(100_000):
            if len(self.answers) == len(self.asked):
                return
            self.end_oldest()
            time.sleep(0.0001)  # For the thread that runs shapes off the ladder.
        raise AssertionError("a request was never answered")


@given(st.lists(st.sampled_from([4, 4, 5, 9, 10, None, None]), max_size=30))
def test_an_exclusive_run_overlaps_no_other_and_every_request_is_answered(steps):
    device = Device()
    for length in steps:
        device.ask(length) if length else device.end_oldest()
    device.drain()
    assert [device.answers[n].data for n in range(len(device.asked))] == [
        [x.tobytes()] for x in device.asked
    ]
    assert all(len(running) == 1 or set(running) == {WIDE} for running in device.engine.starts)


def test_a_lone_row_takes_the_wide_profile_rather_than_wait_for_an_idle_device():
    device = Device()
    for _ in range(3):
        device.ask(4)
    device.end_oldest()
    device.ask(4)
    assert device.engine.starts == [[LONE], [WIDE], [WIDE, WIDE]]


def test_later_requests_do_not_keep_the_device_from_an_exclusive_one():
    device = Device()
    for _ in range(3):
        device.ask(4)
    device.end_oldest()
    for length in (9, 4, 4):
        device.ask(length)
    device.drain()
    assert device.engine.starts == [[LONE], [WIDE], [FIXED], [WIDE]]


def test_an_expired_exclusive_request_holds_nothing_back():
    device = Device()
    device.ask(4)
    device.ask(9, deadline=0)
    device.ask(5)
    while device.end_oldest():
        pass
    eventually(lambda: device.engine.starts == [[LONE], [WIDE]])
    device.drain()
    assert [isinstance(device.answers[n], Reply) for n in range(3)] == [True, False, True]
