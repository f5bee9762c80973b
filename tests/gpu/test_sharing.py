"""Several engines in one runner on a GPU."""

import os
import signal
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.support.models import graph, scale
from tests.support.operations import ONES, Load, factor_of
from tests.support.service import Service, eventually, refusal

pytestmark = pytest.mark.gpu

WEIGHTS_MIB = 64


def heavy_scale(factor):
    """y = x * factor, which it looks up in a large table. One shape keeps its contexts few."""
    model = graph("""
        g (float[1, 4] x) => (float[1, 4] y) <int64 size = {1000}> {
            whole = Cast<to = 7>(x)
            index = Mod(whole, size)
            k = Gather(table, index)
            y = Mul(x, k)
        }""")
    table = np.random.default_rng(0).random(WEIGHTS_MIB * 2**18, np.float32)
    table[:1000] = factor
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    return model


def held_mib(service):
    engines = service.http.get("/system").json()["engines"]
    return sum(engine["memory_bytes"] for engine in engines) / 2**20


def processes_holding(mib):
    """By the driver's ids, which in a container are not ours."""
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    listed = subprocess.run(query, check=True, capture_output=True, text=True).stdout
    rows = (line.split(",") for line in listed.splitlines())
    return {pid for pid, size in rows if abs(int(size) - mib) <= 1}


def test_engines_join_and_leave_under_load_and_return_their_memory(tmp_path):
    with Service(tmp_path) as service:
        name = service.deploy(scale(2))["model"]
        runner, left = service.runner(name), []
        with Load(service, name) as load:
            for factor in (3, 4, 5, 6):
                other = service.deploy(heavy_scale(factor))["model"]
                assert (service.runner(other), factor_of(service, other)) == (runner, factor)
                ours = eventually(lambda: processes_holding(held_mib(service)), 20)
                both = held_mib(service)
                service.http.delete(f"/models/{other}")
                eventually(lambda: len(service.http.get("/system").json()["engines"]) == 1, 20)
                # The count lags by a heartbeat, and another process may match the old one.
                eventually(lambda ours=ours: ours & processes_holding(held_mib(service)), 20)
                left.append(held_mib(service))
                print(f"MiB: {both:.0f} with both, {left[-1]:.0f} after")
                assert both - left[-1] > 0.9 * WEIGHTS_MIB
            load.wait_for_answers()
        assert (load.failures, load.wrong, service.runner(name)) == ({}, [], runner)
        # RTX keeps what its contexts took, and gives it to the next ones. A leak would grow in
        # every round.
        assert np.median(np.diff(left)) < 8


def test_a_sticky_cuda_error_moves_the_engine_that_met_it_to_its_own_runner(tmp_path):
    paths = [str(Path(__file__).with_name("fault")), os.environ.get("PYTHONPATH")]
    environment = {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    with Service(tmp_path, environment=environment) as service:
        hit, neighbour = (service.deploy(scale(factor))["model"] for factor in (2, 3))
        assert list((service.data_dir / "cache").glob("*/*.cache"))
        assert service.runner(hit) == service.runner(neighbour)

        def ruin(times):
            service.runner(hit).send_signal(signal.SIGUSR1)
            eventually(lambda: service.log.count("fault: CUDA_ERROR_ILLEGAL_ADDRESS") == times, 20)
            refusal(service.infer(hit, ONES), 422, "inference_crashed")
            assert (factor_of(service, neighbour), factor_of(service, hit)) == (3, 2)
            return service.runner(neighbour)

        spared = ruin(1)
        assert service.runner(hit) != spared
        assert ruin(2) == spared
