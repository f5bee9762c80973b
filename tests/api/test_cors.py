"""Pages of other origins."""

import pytest

from tests.support import models
from tests.support.service import PATIENCE, Process, Service, eventually, refusal

ALLOWED = "https://app.example"
GRANT = "access-control-allow-origin"


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    origins = "http://localhost:5173, HTTPS://App.Example/"
    with Service(tmp_path_factory.mktemp("cors"), cors_origins=origins, admin_keys="k") as running:
        running.deploy(models.scale(), name="m", backend="onnxruntime")
        yield running


def preflight(service, path, origin, method="POST"):
    headers = {
        "Origin": origin,
        "Access-Control-Request-Method": method,
        "Access-Control-Request-Headers": "authorization,inference-header-content-length",
    }
    with service.client(headers=headers) as keyless:
        return keyless.options(path)


def test_it_is_off_by_default(service):
    for response in (
        preflight(service, "/infer", ALLOWED),
        service.http.get("/models", headers={"Origin": ALLOWED}),
    ):
        refusal(response, 403, "origin_not_allowed")
        assert GRANT not in response.headers


@pytest.mark.parametrize(
    ("method", "path"), [("POST", "/infer"), ("POST", "/v2/models/m/infer"), ("PATCH", "/models/m")]
)
def test_a_preflight_needs_no_key(guarded, method, path):
    response = preflight(guarded, path, ALLOWED, method)
    assert (response.status_code, response.headers[GRANT]) == (200, ALLOWED)
    assert method in response.headers["access-control-allow-methods"]
    assert "authorization" in response.headers["access-control-allow-headers"]
    assert "access-control-allow-credentials" not in response.headers


def test_replies_and_errors_are_readable(guarded):
    raw = {"Inference-Header-Content-Length": "0"}
    with guarded.client(headers={"Origin": ALLOWED, "Authorization": "Bearer k"}) as page:
        for status, response in [
            (200, guarded.infer("m", {"x": [[1, 2, 3, 4]]}, page)),
            (200, page.post("/v2/models/m/infer", content=bytes(2**19), headers=raw)),
            (200, page.get("/models")),
            (422, page.post("/infer", content="{")),
            (404, page.get("/absent")),
            (401, page.get("/models", headers={"Authorization": "Bearer wrong"})),
        ]:
            assert (response.status_code, response.headers[GRANT]) == (status, ALLOWED)
            assert response.headers["access-control-expose-headers"] == "*"
            assert "Origin" in response.headers["vary"]


@pytest.mark.parametrize("origin", ["http://app.example", f"{ALLOWED}.example", "null"])
def test_other_origins_get_nothing(guarded, origin):
    response = preflight(guarded, "/infer", origin)
    assert "ENGINESMITH_CORS_ORIGINS" in refusal(response, 403, "origin_not_allowed")
    assert GRANT not in response.headers
    assert GRANT not in guarded.http.get("/models", headers={"Origin": origin}).headers


def test_every_origin_is_allowed_only_while_there_is_a_key(tmp_path):
    with Process(tmp_path, "serve", "--port", "0", cors_origins=f"{ALLOWED},*") as keyless:
        assert keyless.process.wait(PATIENCE) == 2
        assert "Refusing '*' in ENGINESMITH_CORS_ORIGINS with no key" in keyless.log
    body, page = {"name": "owner", "role": "admin"}, {"Origin": "https://other.example"}
    with Service(tmp_path, "--no-builder", cors_origins="*", admin_keys="k") as first:
        owner = {"Authorization": f"Bearer {first.http.post('/keys', json=body).json()['key']}"}
        with Service(tmp_path, "--no-builder", cors_origins="*") as second:
            assert second.http.get("/models", headers=page | owner).headers[GRANT] == "*"
            first.http.delete("/keys/owner").raise_for_status()
            eventually(lambda: second.http.get("/models").is_success)
            refusal(second.http.post("/keys", json=body, headers=page), 403, "origin_not_allowed")
