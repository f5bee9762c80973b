"""Kernels must not overlap. These use real engines with no HTTP, which cannot fill both lanes."""

import math
import multiprocessing
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import onnx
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
from tests.support import models
from tests.support.builds import Recorder
from tests.support.reference import Reference, relative_error

pytestmark = pytest.mark.gpu

SHAPE = (1, 3, 224, 224)
# If kernels may start early, at least one answer in 3,000 is wrong.
REQUESTS, PICTURES = 20_000, 8


def loaded(folder, model, shape):
    config, plan = BackendConfig(folder, gpu=True), folder / "plan"
    profiles = [Profile("default", {"input": Range(shape, shape, shape)})]
    parsed = open_compiler("tensorrt", config, Recorder()).compile(model, profiles, plan)
    signature = Signature(parsed.inputs, parsed.outputs, profiles)
    return load_engine("tensorrt", plan, signature, config), signature


def in_a_child(function, *arguments):
    """So that this process holds no GPU memory afterwards."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        return child.submit(function, *arguments).result()


def count_answers(folder):
    engine, signature = loaded(folder, exported("resnet50"), SHAPE)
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
    assert in_a_child(count_answers, tmp_path) == [REQUESTS // PICTURES] * PICTURES


def resnet_then_a_branch(path):
    """CUDA cannot capture its runs, as TensorRT decides the branch on the host."""
    model = onnx.load(exported("resnet50"))
    branch = models.graph("""
        g (float[N, 1000] logits) => (float[N, 1000] y) <float zero = {0}> {
            sum_of_logits = ReduceSum<keepdims = 0>(logits)
            is_positive = Greater(sum_of_logits, zero)
            y = If(is_positive) <
                then_branch = t () => (float[N, 1000] a) { a = Softmax(logits) },
                else_branch = e () => (float[N, 1000] b) { b = Neg(logits) }>
        }""").graph
    for part in ("node", "initializer", "output"):
        getattr(model.graph, part).extend(getattr(branch, part))
    onnx.save(model, path)


def plain_answers(folder, feed):
    engine, _ = loaded(folder, folder / "model.onnx", feed["input"].shape)
    return [engine.run(feed, 0)["logits"] for _ in range(200)]


def test_a_run_that_cannot_be_captured_gets_the_same_bits_every_time(tmp_path):
    """If its kernels may start early, RTX 1.4 gives 200 different answers."""
    resnet_then_a_branch(path := tmp_path / "model.onnx")
    feed = {"input": np.random.default_rng(0).standard_normal((4, *SHAPE[1:]), np.float32)}
    answers = in_a_child(plain_answers, tmp_path, feed)
    assert len({answer.tobytes() for answer in answers}) == 1
    assert (
        relative_error({"logits": answers[0]}, {"logits": Reference(path)(feed)["logits"]}) < 0.002
    )
