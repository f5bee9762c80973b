"""What clients see while Postgres is down."""

from datetime import datetime

import pytest
import tritonclient.grpc as triton

from tests.api.test_team_keys import every_request
from tests.support import text
from tests.support.operations import NO_GPU
from tests.support.service import GRPC_DIRECT, Service, eventually, refusal

DESCRIBING = ["/v1/models", "/v1/models/words", "/tei/words/info", "/tei/words:1/info"]
DESCRIBING += ["/v2/models/words", "/v2/models/words/config"]


@pytest.fixture(scope="module")
def outage(postgres, tmp_path_factory):
    """The service, its build, and what the routes that describe the model said before."""
    settings = {"database_url": postgres.new_database(), "environment": NO_GPU}
    with Service(tmp_path_factory.mktemp("outage"), "--grpc-port", "0", **settings) as service:
        files = [text.tokenizer_part()]
        build = service.deploy(text.encoder(), name="words", task="embed", files=files)
        before = {path: service.http.get(path).raise_for_status().json() for path in DESCRIBING}
        version = service.http.get("/models/words/versions/1").json()
        uploaded = datetime.fromisoformat(version["created_at"])
        assert before["/v1/models/words"]["created"] == int(uploaded.timestamp())
        postgres.stop()
        try:
            yield service, build, before
        finally:
            postgres.start()
        assert "Traceback" not in service.log


def test_a_loaded_model_is_described_as_before(outage):
    service, _, before = outage
    assert {path: service.http.get(path).json() for path in DESCRIBING} == before
    with triton.InferenceServerClient(service.grpc, channel_args=GRPC_DIRECT) as client:
        assert client.get_model_metadata("words").name == "words"
        assert client.get_model_config("words").config.name == "words"
        assert len(client.get_model_repository_index().models) == 1
        client.unload_model("words")
        client.load_model("words")


def test_only_the_log_names_the_database_s_host(outage, postgres):
    service, build, _ = outage
    refusal(service.http.get("/models"), 503, "database_unavailable")
    eventually(lambda: f"port {postgres.port}" in service.log)
    for operation, path, options in every_request("words", build["id"]):
        reply = service.http.request(operation.split()[0], path, **options)
        assert reply.status_code != 500, operation
        assert f"port {postgres.port}" not in reply.text, operation
        if path.startswith(("/infer", "/v1", "/v2", "/tei", "/health", "/metrics", "/system")):
            assert reply.status_code != 503 or "database" not in reply.text, operation
