"""Several engines in one runner on a GPU."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support.models import scale
from tests.support.operations import ONES, Load, factor_of
from tests.support.service import Service, eventually, refusal

pytestmark = pytest.mark.gpu


def held_mib(service):
    engines = service.http.get("/system").json()["engines"]
    return sum(engine["memory_bytes"] for engine in engines) / 2**20


def is_what_the_driver_counts(mib):
    query = ["nvidia-smi", "--query-compute-apps=used_memory", "--format=csv,noheader,nounits"]
    listed = subprocess.run(query, check=True, capture_output=True, text=True).stdout.split()
    return any(abs(int(size) - mib) <= 1 for size in listed)


def test_engines_join_and_leave_under_load_and_return_their_memory(tmp_path):
    with Service(tmp_path) as service:
        name = service.deploy(scale(2))["model"]
        runner, alone = service.runner(name), held_mib(service)
        with Load(service, name) as load:
            for factor in (3, 4, 5):
                other = service.deploy(scale(factor))["model"]
                assert (service.runner(other), factor_of(service, other)) == (runner, factor)
                eventually(lambda: is_what_the_driver_counts(held_mib(service)), 20)
                both = held_mib(service)
                service.http.delete(f"/models/{other}")
                eventually(lambda: len(service.http.get("/system").json()["engines"]) == 1, 20)
                eventually(lambda: is_what_the_driver_counts(held_mib(service)), 20)
                print(
                    f"MiB: {alone:.0f} alone, {both:.0f} with both, {held_mib(service):.0f} after"
                )
            load.wait_for_answers()
        assert (load.failures, load.wrong, service.runner(name)) == ({}, [], runner)
        assert held_mib(service) < alone + 64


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
