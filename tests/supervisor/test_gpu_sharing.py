"""Which engines share a GPU's runner. CUDA and the engines are stand-ins, so it is no GPU run."""

import json
import os
from pathlib import Path

import pytest

from tests.support.builds import needs_rtx
from tests.support.models import scale
from tests.support.operations import Load, factor_of
from tests.support.service import Service, eventually, refusal

pytestmark = needs_rtx

BACKENDS = Path(__file__).parents[1] / "backends"


@pytest.fixture(scope="module")
def ledgers(tmp_path_factory):
    return tmp_path_factory.mktemp("ledgers")


@pytest.fixture(scope="module")
def server(tmp_path_factory, ledgers):
    modules = [BACKENDS / "stand_in", BACKENDS / "doubling", os.environ.get("PYTHONPATH")]
    environment = {
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, modules))),
        "CUDA_VISIBLE_DEVICES": "0",
        "CUDA_STAND_IN_LEDGERS": str(ledgers),
    }
    with Service(tmp_path_factory.mktemp("gpu-sharing"), environment=environment) as one:
        build = one.deploy(scale(), name="first")
        assert (build["backend"], build["device"]) == ("tensorrt", "gpu")
        yield one
        assert "Traceback" not in one.log


def memory_by_model(server):
    engines = server.http.get("/system").json()["engines"]
    return {engine["model"]: engine["memory_bytes"] for engine in engines}


def test_an_engine_joins_and_leaves_under_load_and_takes_all_its_memory_along(server, ledgers):
    runner = server.runner("first")
    ledger = ledgers / str(runner.pid)
    held, alone = json.loads(ledger.read_text()), memory_by_model(server)
    with Load(server, "first") as load:
        server.deploy(scale(), name="second")
        assert (server.runner("second"), factor_of(server, "second")) == (runner, 2)
        assert json.loads(ledger.read_text())["graph"] == 2 * held["graph"]
        sizes = memory_by_model(server)
        assert sizes["first"] - sizes["second"] == 600 * 2**20

        server.http.delete("/models/second")
        eventually(lambda: memory_by_model(server) == alone)
        load.wait_for_answers()
    assert (load.failures, load.wrong, server.runner("first")) == ({}, [], runner)
    assert json.loads(ledger.read_text()) == held


def test_an_engine_that_ruins_the_shared_runner_moves_to_its_own(server):
    server.deploy(scale(), name="faulty")
    shared = server.runner("first")
    assert server.runner("faulty") == shared
    refusal(server.infer("faulty", {"x": [[-1234] * 4]}), 422, "inference_crashed")
    assert factor_of(server, "first") == factor_of(server, "faulty") == 2
    spared = server.runner("first")
    assert len({shared, spared, server.runner("faulty")}) == 3

    refusal(server.infer("faulty", {"x": [[-1234] * 4]}), 422, "inference_crashed")
    assert (factor_of(server, "first"), server.runner("first")) == (2, spared)
