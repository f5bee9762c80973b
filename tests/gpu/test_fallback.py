"""ONNX Runtime on CUDA, for models that TensorRT refuses."""

import numpy as np
import pytest

from enginesmith.backends.onnxruntime import has_cuda
from tests.support.batches import together
from tests.support.builds import normal, save_graph
from tests.support.reference import Reference, relative_error
from tests.support.service import Service, eventually, output

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not has_cuda(), reason="needs onnxruntime-gpu")]


def determinants(folder, width):
    """No TensorRT has Det. With a large `width`, the products are worth a GPU."""
    products = " ".join(f"h{n + 1} = MatMul(h{n}, w)" for n in range(8))
    text = f"""(float[n, 4] x) => (float[n] y) <int64[3] square = {{0, 2, 2}}> {{
        h0 = MatMul(x, first) {products} few = MatMul(h8, last) m = Reshape(few, square) y = Det(m)
    }}"""
    scaled = {"w": normal(width, width), "last": normal(width, 4)}
    weights = {name: array / np.float32(width**0.5) for name, array in scaled.items()}
    return save_graph(folder, text, first=normal(4, width), **weights)


@pytest.mark.parametrize(("width", "device"), [(4096, "gpu"), (4, "cpu")])
def test_the_faster_device_is_chosen_and_batches(gpu, tmp_path, width, device):
    path, x = determinants(tmp_path, width), normal(6, 4)
    build = gpu.deploy(path, fallback="true")
    print(build["findings"])
    assert (build["backend"], build["device"]) == ("onnxruntime", device)
    assert build["verification"]["passed"]

    def ask():
        return together(gpu, build["model"], [{"inputs": {"x": row[None]}} for row in x])

    # On a GPU, a batch size that has not run before is first tried in the background.
    replies = eventually(lambda: (some := ask())[0].json()["batch_size"] == 6 and some)
    assert {reply.json()["device"] for reply in replies} == {device}
    answers = {"y": np.concatenate([output(reply) for reply in replies], dtype=np.float32)}
    assert relative_error(answers, Reference(path)({"x": x})) < 0.02


def test_a_rebuild_keeps_the_gpu_and_a_host_with_none_still_serves(tmp_path):
    with Service(tmp_path / "gpu") as service:
        path, x = determinants(tmp_path, 4096), {"x": normal(1, 4)}
        assert service.deploy(path, backend="onnxruntime")["device"] == "cpu"
        build = service.deploy(path, backend="onnxruntime", fallback="true")
        assert build["device"] == "gpu"
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    with Service(tmp_path / "cpu", data_dir=service.data_dir, environment=hidden) as on_cpu:
        assert on_cpu.infer(build["model"], x).json()["device"] == "cpu"
