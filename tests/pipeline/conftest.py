import pytest

from tests.support.models import scale
from tests.support.operations import NO_GPU
from tests.support.pipelines import ADMIN, CHAIN, RETURNING, YIELDING, deploy_pipeline
from tests.support.service import Service


@pytest.fixture(scope="session")
def server(tmp_path_factory):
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
