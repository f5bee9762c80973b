"""JPEGs on their way to a runner and back. CUDA and the decoder are stand-ins: it is no GPU run."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.support.builds import needs_rtx
from tests.support.models import scale
from tests.support.operations import factor_of
from tests.support.pictures import echo, encoded, noise, send_pictures
from tests.support.service import Service, eventually, output

pytestmark = needs_rtx

BACKENDS = Path(__file__).parents[1] / "backends"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    modules = [BACKENDS / name for name in ("stand_in", "doubling", "negatives")]
    environment = {
        "PYTHONPATH": os.pathsep.join([*map(str, modules), os.environ.get("PYTHONPATH", "")]),
        "CUDA_VISIBLE_DEVICES": "0",
    }
    folder = tmp_path_factory.mktemp("gpu-jpegs")
    with Service(folder, environment=environment, gpu_jpeg=True, batch_timeout_seconds=5) as one:
        one.deploy(scale(), name="neighbour")
        yield one
        assert "Traceback" not in one.log


def deploy(server, name, shape="N, 96, 128, 3"):
    """It answers with twice its pixels, as the stand-in for TensorRT does."""
    server.deploy(echo(shape), name=name, image='{"scale": 2}', dims="N=1:2:4")
    eventually(lambda: decoders_of(server, name, photo()) == ["gpu"])


def photo(seed=0, side=30, comment=""):
    return encoded(noise(side, side, 3, seed=seed), "JPEG", quality=95, comment=comment)


def decoders_of(server, model, *files):
    """A byte after its end leaves a JPEG to the CPU."""
    found, expected = (
        output(send_pictures(server, model, *[file + end for file in files]))
        for end in (b"", b"\0")
    )
    return [
        "cpu" if np.array_equal(row, right) else "gpu" if (row + right == 510).all() else "wrong"
        for row, right in zip(found, expected, strict=True)
    ]


@pytest.mark.parametrize("shape", ["N, 8, 12, 3", "N, 96, 128, 3"])
def test_each_file_gets_its_own_pixels_by_socket_or_shared_memory(server, shape):
    deploy(server, name := f"echo{len(shape)}", shape)

    def send(seed):
        return decoders_of(server, name, photo(seed), photo(seed, side=300))

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(send, range(16))) == [["gpu", "gpu"]] * 16
    files = photo(1), photo(2, comment="refuse"), encoded(noise(9, 9, 3)), photo(3)
    assert decoders_of(server, name, *files) == ["gpu", "cpu", "cpu", "gpu"]


@pytest.mark.parametrize("fault", ["crash", "hang"])
def test_a_file_that_ends_the_runner_moves_its_model_and_is_left_to_the_cpu(server, fault):
    deploy(server, fault)
    shared = server.runner("neighbour")
    assert server.runner(fault) == shared
    assert decoders_of(server, fault, photo(comment=fault)) == ["cpu"]
    assert factor_of(server, "neighbour") == 2
    assert len({shared, server.runner("neighbour"), server.runner(fault)}) == 3
