import functools
import subprocess
import sys
from unittest.mock import patch

import pytest
from hypothesis import settings

from tests.runner.fake_cuda import FakeGraph
from tests.support.models import scale
from tests.support.operations import NO_GPU
from tests.support.packages import require
from tests.support.pipelines import ADMIN, CHAIN, RETURNING, YIELDING, deploy_pipeline
from tests.support.postgres import Postgres
from tests.support.service import Service

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@functools.cache
def has_gpu():
    listing = "from enginesmith.backends.cuda.bindings import list_gpus; assert list_gpus()"
    return subprocess.run([sys.executable, "-c", listing], capture_output=True).returncode == 0


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="module")
def fake_graphs():
    """For engines on the fake CUDA of tests/runner."""
    with patch.object(require("enginesmith.backends.tensorrt.context"), "Graph", FakeGraph):
        yield


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def database_url(request):
    """An empty database of each kind. None stands for SQLite in the data folder."""
    return (
        request.getfixturevalue("postgres").new_database() if request.param == "postgres" else None
    )


@pytest.fixture(scope="session")
def shared_service(tmp_path_factory):
    # GPUs are hidden, so that these tests give the same results on every machine.
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    with Service(tmp_path_factory.mktemp("service"), workers=2, environment=hidden) as running:
        yield running


@pytest.fixture
def service(shared_service):
    """One service on SQLite for all tests that need no settings. Use unique model names."""
    start = len(shared_service.log)
    yield shared_service
    assert "Traceback" not in (log := shared_service.log[start:]), log


@pytest.fixture(scope="session")
def postgres_service(tmp_path_factory, postgres):
    folder, hidden = tmp_path_factory.mktemp("service"), {"CUDA_VISIBLE_DEVICES": ""}
    with Service(folder, database_url=postgres.new_database(), environment=hidden) as running:
        yield running


@pytest.fixture(params=["shared_service", "postgres_service"], ids=["sqlite", "postgres"])
def each_service(request):
    """Like `service`, once on each kind of database."""
    running = request.getfixturevalue(request.param)
    start = len(running.log)
    yield running
    assert "Traceback" not in (log := running.log[start:]), log


@pytest.fixture(scope="session")
def pipeline_service(tmp_path_factory):
    """A service with pipelines turned on, and a few of them."""
    settings = {"pipelines": True, "admin_keys": ADMIN, "environment": NO_GPU}
    settings |= {"pipeline_memory_mb": 512, "batch_timeout_seconds": 6, "shared_memory_mb": 32}
    with Service(tmp_path_factory.mktemp("pipelines"), "--grpc-port", "0", **settings) as running:
        running.deploy(scale(2, "N, L"), name="double", dims="N=1:8:64,L=1:4:65536")
        running.deploy(scale(3), name="triple")
        deploy_pipeline(running, CHAIN, name="chain", uses="double,triple")
        deploy_pipeline(running, RETURNING, name="returning", uses="double, chain:1")
        deploy_pipeline(running, YIELDING, name="yielding", uses="double")
        yield running
