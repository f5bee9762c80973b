"""What only a GPU can show of the runner and the TensorRT adapter."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.support import models
from tests.support.batches import together
from tests.support.service import Service, eventually, output, refusal

pytestmark = pytest.mark.gpu
both_bindings = pytest.mark.parametrize("binding", ["cuda-bindings", "pycuda"])

X = {"x": [[1, 2, 3, 4]]}


@both_bindings
def test_a_tiny_engine_shows_that_tensorrt_drives_the_gpu(gpu):
    system = gpu.http.get("/system").json()
    runtime = next(runtime for runtime in system["runtimes"] if runtime["backend"] == "tensorrt")
    print(runtime, system["gpus"])
    assert (runtime["can_run"], runtime["device"]) == (
        True,
        system["gpus"][0]["compute_capability"],
    )


@both_bindings
def test_the_rows_that_fill_up_a_warm_shape_reach_no_client(gpu):
    name = gpu.deploy(models.scale())["model"]
    replies = together(gpu, name, [{"inputs": {"x": [[n] * 4]}} for n in range(11)])
    assert [(reply.json()["batch_size"], output(reply)[0, 0]) for reply in replies] == [
        (11, 2 * n) for n in range(11)
    ]


@both_bindings
def test_large_outputs_of_a_shared_run_reach_their_own_clients(gpu):
    """The transposed one lies apart in a batch, and the others in one piece."""
    model = models.graph("""
        g (float[N, 2, 8192] x) => (float[N, 2, 8192] y, float[2, N, 8192] z, float[N, 2, 8192] w) {
            y = Add(x, x)
            z = Transpose<perm = [1, 0, 2]>(x)
            w = Neg(x)
        }""")
    name = gpu.deploy(model, dims="N=1:8:16")["model"]

    def batch_size_for(seed):
        x = np.random.default_rng(seed).random((1 + seed % 3, 2, 8192), np.float32)
        found, headers = gpu.infer_arrays(name, {"x": x})
        for tensor, expected in {"y": 2 * x, "z": x.swapaxes(0, 1), "w": -x}.items():
            assert np.array_equal(found[tensor], expected)
        return int(headers["enginesmith-batch-size"])

    with ThreadPoolExecutor(32) as pool:
        assert max(pool.map(batch_size_for, range(1000))) > 3


@both_bindings
def test_shape_tensor_inputs(gpu):
    ranges = {"out_size": {"min": [4, 4], "opt": [8, 8], "max": [16, 16], "values": True}}
    path = Path(__file__).parents[1] / "cases" / "shape_tensor_input.onnx"
    name, x = gpu.deploy(path, profiles=json.dumps({"p": ranges}))["model"], np.ones((1, 1, 8, 8))
    for size in ([12, 10], [4, 16], [12, 10]):
        y = output(gpu.infer(name, {"x": x, "out_size": size}))
        assert y.shape == (1, 1, *size)
        assert np.allclose(y, 1)
    assert refusal(gpu.infer(name, {"x": x, "out_size": [3, 8]}), 422, "shape_outside_profile")


def test_a_shape_that_the_graph_cannot_take_fails_alone(gpu):
    pairs_after_the_first = models.graph("""
        g (float[N, L] x) => (float[N, M, 2] y)
            <int64[3] shape = {0, -1, 2}, int64[1] one = {1}, int64[1] end = {99}> {
            rest = Slice(x, one, end, one)
            y = Reshape(rest, shape)
        }""")
    name = gpu.deploy(pairs_after_the_first, dims="N=1:1:2,L=3:5:9")["model"]
    even, odd = together(gpu, name, [{"inputs": {"x": np.ones((1, n))}} for n in (4, 7)])
    assert refusal(even, 422, "inference_failed")
    assert output(odd).shape == (1, 3, 2)


def test_shapes_off_the_ladder_run_as_graphs_while_buffers_grow(tmp_path):
    with Service(tmp_path, ladder_memory_mb=1) as service:
        name = service.deploy(models.scale(), dims="N=1:8:4096")["model"]
        for rows in (1, 1, 4096, 1, 8, 8, 4096):
            x = np.arange(rows * 4).reshape(rows, 4)
            assert np.array_equal(output(service.infer(name, {"x": x})), 2 * x)
    assert "no graph" not in service.log


def test_a_bf16_graph_builds_as_it_is(gpu):
    model = models.graph("g (bfloat16[N, 4] x) => (bfloat16[N, 4] y) { y = Add(x, x) }")
    assert output(gpu.infer(gpu.deploy(model)["model"], X)).tolist() == [[2, 4, 6, 8]]


def test_an_engine_from_a_worker_with_no_gpu_is_verified_before_it_serves(tmp_path):
    with Service(tmp_path / "cpu", environment={"CUDA_VISIBLE_DEVICES": ""}) as builder:
        build = builder.deploy(models.scale(), backend="tensorrt")
    with Service(tmp_path / "gpu", data_dir=builder.data_dir) as service:
        reply = eventually(lambda: (r := service.infer(build["model"], X)).is_success and r, 60)
        assert output(reply).tolist() == [[2, 4, 6, 8]]
        served = reply.json()["build"]
        assert eventually(lambda: service.build(served)["verification"]["passed"], 30)
        print("rebuilt for this GPU" if served != build["id"] else "loaded as it was")
