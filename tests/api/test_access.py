"""Keys on every route, other sites' pages, and secrets."""

import json
import re
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import pytest
from fastapi.routing import iter_route_contexts

from enginesmith.api.app import create_app
from enginesmith.api.http import middleware
from enginesmith.system.settings import Settings
from tests.cli.test_commands import run_on
from tests.support.batches import receive
from tests.support.models import scale
from tests.support.operations import NO_GPU, ONES, begin_upload, held_build
from tests.support.service import Service, eventually, refusal

ADMIN, OTHER_ADMIN, INFER, CLOUD = "admin-3f9a1c", "admin-77b2e0", "infer-c41d8e", "cloud-5e60aa"
SECRETS = (ADMIN, OTHER_ADMIN, INFER, CLOUD)

STATIC = {"/", "/console/_", "/docs", "/docs/_"}
OPEN = STATIC | {f"{v2}/health/{k}" for v2 in ("", "/v2") for k in ("live", "ready")}
TEI = {"/tei/_", "/tei/_/embed", "/tei/_/rerank", "/tei/_/predict", "/tei/_/tokenize"}
TEXT = TEI | {"/v1/embeddings", "/v1/rerank", "/v2/rerank"}
INFERENCE = TEXT | {"/infer", "/infer/", "/v2/models/_/infer", "/v2/models/_/versions/_/infer"}
FOR_INFER_KEYS = {
    *(("POST", path) for path in (*INFERENCE, "/v2/repository/index")),
    *(("GET", path) for path in ("/metrics", "/models", "/models/_", "/models/_/versions/_")),
    *(("GET", path) for path in ("/v2", "/v2/models/stats", "/whoami")),
    *(("GET", path) for path in ("/v1/models", "/v1/models/_", "/tei/_/info", "/tei/_/health")),
    *(
        (method, f"/v2/{kind}sharedmemory{region}/{action}")
        for kind in ("system", "cuda")
        for region in ("", "/region/_")
        for method, action in [("GET", "status"), ("POST", "unregister")]
    ),
    *(
        ("GET", f"/v2/models/_{version}{part}")
        for version in ("", "/versions/_")
        for part in ("", "/ready", "/config", "/stats")
    ),
}


def every_route():
    """The framework's own table, which lists what OpenAPI hides, and the routes beside it."""
    framework = create_app(SimpleNamespace(settings=Settings()))._framework
    return {("POST", path) for path in (*INFERENCE, *middleware._BY_PATH)} | {
        (method, re.sub(r"\{.*?\}", "_", route.path))
        for route in iter_route_contexts(framework.routes)
        for method in route.methods
    }


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    with Service(
        tmp_path_factory.mktemp("guarded"),
        admin_keys=f"{ADMIN} , {OTHER_ADMIN}",
        infer_keys=INFER,
        log_level="debug",
        log_format="json",
        environment=NO_GPU | {"AWS_SECRET_ACCESS_KEY": CLOUD, "ENGINESMITH_INFER_KEY": CLOUD},
    ) as running:
        running.deploy(scale(), name="doubler")
        yield running
    assert [secret for secret in SECRETS if secret in running.log] == []
    with closing(sqlite3.connect(running.data_dir / "enginesmith.db")) as database:
        assert not any(secret in line for line in database.iterdump() for secret in SECRETS)


def test_every_route_obeys_the_keys(guarded):
    routes = every_route()
    assert routes >= FOR_INFER_KEYS | {("GET", path) for path in OPEN} | {("POST", "/models")}
    with guarded.client(headers={}) as client:
        for method, path in sorted(routes):
            found = [
                client.request(method, path, headers=headers).status_code
                for headers in ({}, bearer("wrong"), bearer(INFER), bearer(OTHER_ADMIN))
            ]
            allowed = found[-1]
            if path in OPEN:
                expected = [allowed] * 4
            else:
                may_infer = (method.replace("HEAD", "GET"), path) in FOR_INFER_KEYS
                expected = [401, 401, allowed if may_infer else 403, allowed]
            assert found == expected, (method, path)
            assert allowed not in (401, 403, 500), (method, path)


def test_the_command_line_names_a_build_with_an_infer_key(guarded):
    build = guarded.http.get("/models/doubler").json()["builds"][0]["id"]
    words = ("infer", "doubler", "x=[[1, 1, 1, 1]]", "--key", INFER, "--json")
    assert run_on(guarded.url, *words, "--build", build[:8])["build"] == build


@pytest.mark.parametrize(
    ("header", "status"),
    [
        (f"Bearer {INFER}", 200),
        (f"bearer   {ADMIN}", 200),
        (f"Bearer {INFER[:-1]}", 401),
        (f"Bearer {INFER.upper()}", 401),
        (f"Basic {INFER}", 401),
        (INFER, 401),
        ("Bearer", 401),
    ],
)
def test_a_key_must_be_whole_and_sent_as_a_bearer(guarded, header, status):
    body = {"model": "doubler", "inputs": ONES}
    response = guarded.http.post("/infer", json=body, headers={"Authorization": header})
    assert response.status_code == status
    if status == 401:
        assert "Authorization: Bearer" in refusal(response, 401, "unauthorized")
        assert response.headers["www-authenticate"] == "Bearer"


def test_an_unknown_path_or_a_key_in_the_url_tells_nothing(guarded):
    with guarded.client(headers={}) as client:
        refusal(client.get("/absent"), 401)
        refusal(client.get("/models", params={"key": ADMIN}), 401)
        refusal(client.get("/console/%2e%2e/settings.py"), 404)


def test_an_upload_with_no_key_is_refused_before_its_body(guarded, monkeypatch):
    monkeypatch.setattr(guarded, "key", "wrong")
    with begin_upload(guarded, length=2**32, sent=0) as connection:
        refusal(receive(connection), 401)


def test_processes_that_touch_uploads_are_given_no_secret(guarded):
    with held_build(guarded):
        eventually(lambda: guarded.children("reference_child"))
        modules = ("steps.main", "reference_child", "runner.main")
        for module in modules:
            (child,) = guarded.children(module)
            with open(f"/proc/{child.pid}/fd/0", "rb") as task:
                given = f"{child.environ()} {child.cmdline()} {task.read()}"
            assert "PATH" in given
            assert [secret for secret in SECRETS if secret in given] == []


def test_the_log_is_json_with_request_ids(guarded):
    upload = guarded.upload(scale(), wait=False, headers={"X-Request-ID": "trace-17"})
    odd = guarded.http.get("/models/a%0Ab", headers={"X-Request-ID": 'not "an" id'})
    assert upload.headers["x-request-id"] == "trace-17"
    eventually(lambda: odd.headers["x-request-id"] in guarded.log)
    lines = [json.loads(line) for line in guarded.log.rpartition("\n")[0].splitlines()]
    assert all(line.keys() >= {"time", "level", "process", "message"} for line in lines)
    accepted, answered = (line for line in lines if line.get("request_id") == "trace-17")
    assert accepted["build"] == upload.json()["build"]["id"]
    assert (answered["method"], answered["path"], answered["status"]) == ("POST", "/models", 202)
    assert "Did you mean ENGINESMITH_INFER_KEYS?" in guarded.log


@pytest.mark.parametrize(
    ("headers", "code"),
    [
        ({"Origin": "https://other.example"}, "origin_not_allowed"),
        ({"Origin": "null"}, "origin_not_allowed"),
        ({"Sec-Fetch-Site": "cross-site"}, "origin_not_allowed"),
        ({"Sec-Fetch-Site": "same-site"}, "origin_not_allowed"),
        ({"Origin": "http://localhost:1", "Host": "localhost:2"}, "origin_not_allowed"),
        ({"Origin": "http://other.example", "Host": "other.example"}, "host_not_allowed"),
        ({"Host": "127.0.0.1.other.example"}, "host_not_allowed"),
    ],
)
def test_with_no_key_another_site_s_page_drives_no_route(service, headers, code):
    for method, path in sorted(every_route()):
        if path not in OPEN and method != "HEAD":
            refusal(service.http.request(method, path, headers=headers), 403, code)


@pytest.mark.parametrize("host", ["localhost:8000", "LOCALHOST", "[::1]:8000", "gpu-box:80"])
def test_with_no_key_the_service_s_own_pages_are_answered(service, host):
    headers = {"Host": host, "Origin": f"http://{host}"}
    assert service.http.get("/models", headers=headers).status_code == 200


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Sec-Fetch-Site": "same-origin"}, 404),
        ({"Sec-Fetch-Site": "none"}, 404),
        ({"Referer": "http://gpu-box/docs"}, 404),
        ({"Referer": "http://other.example/gpu-box/"}, 403),
        ({}, 403),
        ({"User-Agent": "Mozilla/5.0 (Windows NT 10.0) PowerShell/7.4"}, 404),
    ],
)
def test_with_no_key_a_browser_that_could_start_a_load_must_show_its_site(service, headers, status):
    browser = {"Host": "gpu-box", "User-Agent": "Mozilla/5.0 Gecko/20100101 Firefox/140.0"}
    for path in ("/v2/models/absent/ready", "/v2/models/absent/versions/1/ready"):
        refusal(service.http.get(path, headers=browser | headers), status)


def test_with_a_key_any_host_name_will_do(guarded):
    assert guarded.http.get("/models", headers={"Host": "models.example"}).status_code == 200
