import pytest


@pytest.fixture(scope="session")
def server(pipeline_service):
    return pipeline_service
