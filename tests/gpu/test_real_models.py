"""ResNet-50 and a BERT-style encoder on TensorRT, against ONNX Runtime."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from threading import Event

import numpy as np
import onnx
import pytest

from benchmarks.exports import VOCABULARY, exported
from tests.support.operations import require_binding
from tests.support.reference import Reference, relative_error
from tests.support.service import Service, npz, unique_name

pytestmark = pytest.mark.gpu
both_bindings = pytest.mark.parametrize("binding", ["cuda-bindings", "pycuda"])

CLIENTS = 64
# TensorRT multiplies fp32 as TF32, which keeps ten bits.
TF32, FP16, INT8 = 0.002, 0.02, 0.15


def images(random, rows, *_):
    # Each has a brightness of its own: random weights answer all plain noise alike.
    noise = random.standard_normal((rows, 3, 224, 224), np.float32)
    return {"input": noise * 0.5 + random.uniform(-1.5, 1.5, (rows, 3, 1, 1)).astype(np.float32)}


def tokens(random, rows, length):
    mask = np.arange(length) < random.integers(1, length + 1, (rows, 1))
    ids = random.integers(0, VOCABULARY, (rows, length))
    return {"input_ids": ids * mask, "attention_mask": mask.astype(np.int64)}


def ranges(names, *corners):
    return {name: dict(zip(("min", "opt", "max"), corners, strict=True)) for name in names}


def curl_upload(service, path, *fields):
    name = unique_name()
    form = [f"-F{field}" for field in (f"file=@{path}", f"name={name}", *fields)]
    command = ["curl", "-sS", *form, f"{service.url}/models?wait=true"]
    reply = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    assert "error" not in reply, reply["error"]
    assert (reply["build"]["backend"], reply["build"]["verification"]["passed"]) == (
        "tensorrt",
        True,
    )
    print(reply["build"]["verification"])
    return reply["build"]


def check_corners(service, build, reference, make_inputs, tolerance):
    random, worst = np.random.default_rng(0), 0.0
    for profile, inputs in build["profiles"].items():
        for shape in next(iter(inputs.values())).values():
            feed = make_inputs(random, *shape)
            outputs, headers = service.infer_arrays(build["model"], feed, profile=profile)
            assert headers["enginesmith-profile"] == profile
            worst = max(worst, relative_error(outputs, reference(feed)))
    print(f"corners: relative error {worst:.2g}")
    assert worst < tolerance


def check_under_load(service, build, reference, feeds, tolerance):
    expected = [reference(feed) for feed in feeds]

    def ask(number):
        with service.client() as client:
            answers = [
                service.infer_arrays(build["model"], feeds[number], client) for _ in range(5)
            ]
        return [
            (relative_error(outputs, expected[number]), int(headers["enginesmith-batch-size"]))
            for outputs, headers in answers
        ]

    runner = service.runner(build["model"])
    with ThreadPoolExecutor(CLIENTS) as pool:
        # The GPU outruns Python's clients, so it starts late, and finds a full queue.
        runner.suspend()
        try:
            results = pool.map(ask, range(CLIENTS))
            Event().wait(2)
        finally:
            runner.resume()
        worst = {size: float(error) for error, size in sorted(chain(*results))}
    print(f"{CLIENTS} clients, relative errors by batch size: {worst}")
    assert max(worst.values()) < tolerance
    assert max(worst) > max(len(next(iter(feed.values()))) for feed in feeds)


@both_bindings
def test_resnet50(gpu):
    def batches(*sizes):
        return ranges(["input"], *([size, 3, 224, 224] for size in sizes))

    path, profiles = exported("resnet50"), {"small": batches(1, 2, 4), "large": batches(5, 8, 16)}
    build, reference = curl_upload(gpu, path, f"profiles={json.dumps(profiles)}"), Reference(path)
    check_corners(gpu, build, reference, images, TF32)
    random = np.random.default_rng(1)
    check_under_load(gpu, build, reference, [images(random, 1) for _ in range(CLIENTS)], TF32)


@pytest.mark.parametrize(
    "settings",
    [{}, {"cuda": "pycuda"}, {"ladder_memory_mb": 1}],
    ids=["on a lane", "pycuda", "off the ladder"],
)
def test_resnet50_at_a_fixed_batch(tmp_path, settings):
    """If its kernels may start early, RTX 1.4 gets most of these answers wrong."""
    require_binding(settings.get("cuda"))
    path, feed = exported("resnet50"), images(np.random.default_rng(1), 4)
    with Service(tmp_path, **settings) as service:
        name = curl_upload(service, path, "dims=batch=4:4:4")["model"]
        answers = [service.infer_arrays(name, feed)[0] for _ in range(100)]
    assert len({answer["logits"].tobytes() for answer in answers}) == 1
    assert relative_error(answers[0], Reference(path)(feed)) < TF32


@both_bindings
def test_encoder(gpu):
    names = ["input_ids", "attention_mask"]
    profiles = {
        "short": ranges(names, [1, 1], [4, 16], [8, 32]),
        "long": ranges(names, [1, 33], [2, 128], [4, 512]),
    }
    path = exported("encoder")
    build, reference = curl_upload(gpu, path, f"profiles={json.dumps(profiles)}"), Reference(path)
    check_corners(gpu, build, reference, tokens, TF32)
    # Lengths 16 and 128 are on the ladder; 21 starts off it, and joins it meanwhile.
    random = np.random.default_rng(1)
    feeds = [tokens(random, 1 + n % 2, (16, 21, 128)[n % 3]) for n in range(CLIENTS)]
    check_under_load(gpu, build, reference, feeds, TF32)


def test_encoder_in_fp16_with_padding(gpu):
    path, pad = exported("encoder"), "pad=input_ids:0,attention_mask:0"
    build = curl_upload(gpu, path, "precision=fp16", "dims=batch=1:4:8,length=1:32:64", pad)
    random, reference = np.random.default_rng(1), Reference(path)
    check_corners(gpu, build, reference, tokens, FP16)
    feeds = [tokens(random, 1, length) for length in range(1, CLIENTS + 1)]
    check_under_load(gpu, build, reference, feeds, FP16)


def test_resnet50_in_int8(gpu, tmp_path):
    path, sample = exported("resnet50"), tmp_path / "sample.npz"
    sample.write_bytes(npz(**images(np.random.default_rng(2), 16)))
    build = curl_upload(gpu, path, "precision=int8", "dims=batch=1:2:4", f"sample=@{sample}")
    graph = onnx.load_from_string(gpu.http.get(f"/builds/{build['id']}/onnx").content).graph
    # RTX before 1.7 can run only the last layer in int8.
    is_partial = "int8_partial" in [finding["code"] for finding in build["findings"]]
    pairs = sum(node.op_type == "QuantizeLinear" for node in graph.node)
    assert pairs == 2 if is_partial else pairs >= 49
    check_corners(gpu, build, Reference(path), images, INT8)


def test_resnet50_in_fp16_is_refitted_under_load(gpu):
    path, random = exported("resnet50"), np.random.default_rng(3)
    build = curl_upload(gpu, path, "precision=fp16", "dims=batch=1:2:4", "refit=true")
    check_corners(gpu, build, Reference(path), images, FP16)
    retrained = onnx.load(path)
    for weight in retrained.graph.initializer:
        values = onnx.numpy_helper.to_array(weight)
        changed = values * random.uniform(0.5, 1.4, values.shape).astype(values.dtype)
        weight.CopyFrom(onnx.numpy_helper.from_array(changed, weight.name))
    feed, refitted = images(random, 1), Event()
    expected = {"1": Reference(path)(feed), "2": Reference(retrained)(feed)}
    assert relative_error(expected["1"], expected["2"]) > 5 * FP16

    def keep_asking():
        versions = []
        with gpu.client() as client:
            while "2" not in versions[-1:] or not refitted.is_set():
                outputs, headers = gpu.infer_arrays(build["model"], feed, client)
                versions.append(headers["enginesmith-version"])
                assert relative_error(outputs, expected[versions[-1]]) < FP16
                if refitted.wait(0.01) and response.status_code != 201:
                    break
        return versions

    with ThreadPoolExecutor(8) as pool:
        load = [pool.submit(keep_asking) for _ in range(8)]
        try:
            response = gpu.upload(retrained, path=f"/models/{build['model']}/refit")
        finally:
            refitted.set()
    assert response.status_code == 201, response.text
    seen = [client.result() for client in load]
    print(f"{sum(map(len, seen))} requests during the refit")
    assert all(set(versions) == {"1", "2"} for versions in seen)
    assert response.json()["build"]["verification"]["passed"]
    log = gpu.http.get(f"/builds/{response.json()['build']['id']}/logs").text
    assert "Engine generation completed" not in log
