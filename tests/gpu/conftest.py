from contextlib import ExitStack

import pytest

from tests.support.operations import require_binding
from tests.support.service import Service


@pytest.fixture(scope="session")
def gpu_services(tmp_path_factory):
    """One for each way to call CUDA, started when first asked for."""
    running = {}
    with ExitStack() as stack:

        def service_for(binding):
            require_binding(binding)
            if binding not in running:
                folder = tmp_path_factory.mktemp(binding)
                running[binding] = stack.enter_context(Service(folder, workers=2, cuda=binding))
            return running[binding]

        yield service_for


@pytest.fixture
def binding():
    return "cuda-bindings"


@pytest.fixture
def gpu(gpu_services, binding):
    """A service on the GPU. Parametrize `binding` to try pycuda too."""
    service = gpu_services(binding)
    start = len(service.log)
    yield service
    for model in service.http.get("/models").json()["items"]:
        service.http.delete(f"/models/{model['name']}")
    print(log := service.log[start:])
    assert "Traceback" not in log
