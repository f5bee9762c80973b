"""Each image, as docs/deployment.md runs it, but with no GPU."""

import hashlib
import json

import numpy as np
import onnx
import psutil
import pytest
import tritonclient.grpc

from tests.image.containers import KEY, Container, docker
from tests.support import text
from tests.support.models import graph
from tests.support.programs import free_ports
from tests.support.service import GRPC_DIRECT, unique_name

ON_CPU = ("-F", "backend=onnxruntime")


@pytest.fixture
def start():
    """Each container has the volume of the one before it."""
    volume, names = unique_name(), []

    def run(image, *flags):
        names.append(name := unique_name())
        (port,) = free_ports(1)
        flags += (f"--publish=127.0.0.1:{port}:8000", f"--volume={volume}:/data")
        flags += ("--stop-timeout=45", f"--env=ENGINESMITH_ADMIN_KEYS={KEY}")
        docker("run", "--detach", f"--name={name}", *flags, f"enginesmith-test:{image}")
        return Container(name, port)

    yield run
    for name in names:
        docker("rm", "--force", name, check=False)
    docker("volume", "rm", volume)


@pytest.mark.parametrize(("image", "flags"), [("cpu", ()), ("rtx", ON_CPU)])
def test_it_serves_stops_cleanly_and_keeps_its_models(start, image, flags):
    first = start(image)
    assert first.upload(*flags)["build"]["verification"]["passed"]
    outputs = first.infer()["outputs"]
    assert sum(outputs["probabilities"]["data"][0]) == pytest.approx(1)

    _, *health_check = first.details["Config"]["Healthcheck"]["Test"]
    assert first.run(*health_check, check=False).returncode == 0
    assert first.run("env", "ENGINESMITH_PORT=8001", *health_check, check=False).returncode == 1
    owners = first.run("sh", "-c", "grep -h ^Uid: /proc/[0-9]*/status; true").stdout
    assert set(owners.split()) == {"Uid:", "10001"}

    docker("stop", first.name)
    assert first.details["State"]["ExitCode"] == 0
    assert "error" not in {json.loads(line)["level"] for line in first.log.splitlines()}
    assert start(image).infer()["outputs"] == outputs


def test_it_embeds_text_and_speaks_grpc(start):
    (port,) = free_ports(1)
    container = start("cpu", f"--publish=127.0.0.1:{port}:8001", "--env=ENGINESMITH_GRPC_PORT=8001")
    files = [("file", ("text.onnx", text.encoder().SerializeToString())), text.tokenizer_part()]
    container.request("POST", "/models?wait=true", files=files, data={"task": "embed"})
    reply = container.request("POST", "/v1/embeddings", json={"model": "text", "input": "a cat"})
    (right,) = text.unit(text.means(["a cat"]))
    np.testing.assert_allclose(reply.json()["data"][0]["embedding"], right, atol=1e-5)

    with tritonclient.grpc.InferenceServerClient(
        f"127.0.0.1:{port}", channel_args=GRPC_DIRECT
    ) as client:
        assert client.is_model_ready("text", headers={"authorization": f"Bearer {KEY}"})


@pytest.mark.skipif(psutil.cpu_count(logical=False) < 2, reason="needs two cores")
def test_the_models_share_the_cpu_limit(start):
    # Too large to share a runner, so the threads of its process are its own.
    model = graph("g (int64[N] x) => (y) { y = Gather(table, x) }")
    table = onnx.numpy_helper.from_array(np.arange(5 * 2**20, dtype=np.float32), "table")
    model.graph.initializer.append(table)

    def threads(container, name):
        files = {"file": (f"{name}.onnx", model.SerializeToString())}
        build = container.request("POST", "/models?wait=true", files=files).json()["build"]
        engines = container.request("GET", "/system").json()["engines"]
        (pid,) = [engine["pid"] for engine in engines if engine["build"] == build["id"]]
        return len(container.run("ls", f"/proc/{pid}/task").stdout.split())

    container = start("cpu", "--cpus=2")
    alone, replacement, beside = (threads(container, name) for name in "aab")
    assert (replacement, beside) == (alone, alone - 1)


def test_it_does_not_serve_without_a_key():
    result = docker("run", "--rm", "enginesmith-test:cpu", check=False)
    assert (result.returncode, "ENGINESMITH_ADMIN_KEYS" in result.stderr) == (2, True)


def test_with_no_gpu_the_rtx_image_builds_an_engine_and_leaves_the_cpu_alone(start):
    container = start("rtx")
    build = container.upload()["build"]
    assert (build["state"], build["runtime"]["name"]) == ("succeeded", "tensorrt-rtx")
    plan = container.request("GET", f"/builds/{build['id']}/engine").content
    assert hashlib.sha256(plan).hexdigest() == build["engine"]["sha256"]
    assert container.infer()["code"] == "cannot_run_here"
    assert "--gpus all" in container.log


def test_the_gpu_image_has_onnx_runtime_for_cuda_and_looks_where_gke_puts_the_driver():
    def python(code, *flags):
        return docker(
            "run", "--rm", *flags, "--entrypoint=python", "enginesmith-test:rtx", "-c", code
        )

    providers = python("import onnxruntime; print(onnxruntime.get_available_providers())")
    assert "CUDAExecutionProvider" in providers.stdout
    # Any library will do, to see whether the loader finds it.
    python(
        "import ctypes, os; os.symlink('/lib/x86_64-linux-gnu/libz.so.1', "
        "'/usr/local/nvidia/lib64/libcuda.so.1'); ctypes.CDLL('libcuda.so.1')",
        "--tmpfs=/usr/local/nvidia/lib64:mode=1777",
    )
