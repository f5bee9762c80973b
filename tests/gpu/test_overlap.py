"""A runner's scheduler on a real engine, as Python's HTTP clients cannot keep both lanes full."""

import math
import multiprocessing
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

from benchmarks.exports import exported
from enginesmith.backends import load_engine, open_compiler
from enginesmith.backends.cuda import open_cuda
from enginesmith.backends.interface import BackendConfig
from enginesmith.core.profiles import Profile, Range
from enginesmith.core.signature import Signature
from enginesmith.ipc.runner_messages import Request
from enginesmith.runner.gpu_scheduler import GpuScheduler
from enginesmith.runner.stacking import Outlet
from enginesmith.runner.warmup import WarmLadder
from tests.support.builds import Recorder

pytestmark = pytest.mark.gpu

SHAPE = (1, 3, 224, 224)
# If kernels may start early, at least one answer in 3,000 is wrong.
REQUESTS, PICTURES = 20_000, 8


def count_answers(folder):
    config, plan = BackendConfig(folder, gpu=True), folder / "plan"
    profiles = [Profile("default", {"input": Range(SHAPE, SHAPE, SHAPE)})]
    compiler = open_compiler("tensorrt", config, Recorder())
    parsed = compiler.compile(exported("resnet50"), profiles, plan)
    signature = Signature(parsed.inputs, parsed.outputs, profiles)
    engine = load_engine("tensorrt", plan, signature, config)
    pictures = np.random.default_rng(0).standard_normal((PICTURES, *SHAPE), np.float32)
    open_cuda("cuda-bindings").pin(pictures)
    warm = WarmLadder(engine, signature, cap=2**32)
    warm.fill()
    assert len(warm.lanes) == 2

    answers, outlet = Counter(), Outlet(np.empty(0, np.uint8), 2**20)
    scheduler = GpuScheduler(engine, signature, outlet, lambda _: None, lambda: None, warm)
    for number in range(REQUESTS):
        request = Request(number, (SHAPE,), (), ("logits",), None, 1, number, math.inf)
        inputs = {"input": pictures[number % PICTURES]}
        scheduler.add(request, inputs, lambda reply: answers.update(reply.data))
    while scheduler.advance():
        pass
    return list(answers.values())


def test_a_fixed_shape_gets_the_same_bits_every_time(tmp_path):
    # A process of its own, so that this one holds no GPU memory afterwards.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        counts = child.submit(count_answers, tmp_path).result()
    assert counts == [REQUESTS // PICTURES] * PICTURES
