"""Named keys, on one host with SQLite and on two with Postgres."""

import json
import re
from contextlib import ExitStack

import pytest

import enginesmith
from enginesmith.api.app import create_framework
from enginesmith.api.openapi.document import build_document
from tests.api.test_access import bearer
from tests.cli.test_commands import run_on
from tests.support.models import scale
from tests.support.operations import NO_GPU, ONES, log_of
from tests.support.service import Service, eventually, output, refusal, unique_name

ADMIN = "admin-5b0e77"
OWN = "team-a.main"
# Each differs from what the patterns take by one character.
HIDDEN, HIDDEN_TOO = "Team-a.other", "team-a-other"
NO_BUILD = "0" * 32
SECRETS = []


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def hosts(request, tmp_path_factory):
    """The host that builds and makes keys, and the one that the teams use."""
    root = tmp_path_factory.mktemp("teams")
    settings = {"admin_keys": ADMIN, "environment": NO_GPU, "log_level": "debug"}
    if request.param == "postgres":
        database = request.getfixturevalue("postgres").new_database()
        settings |= {"database_url": database, "blob_url": root / "blobs"}
    with ExitStack() as stack:
        first = second = stack.enter_context(Service(root / "first", **settings))
        if request.param == "postgres":
            second = stack.enter_context(Service(root / "second", "--no-builder", **settings))
        first.deploy(scale(2), name=OWN, refit=True)
        eventually(lambda: second.infer(OWN, ONES).is_success)
        yield first, second
        written = first.log + second.log
        assert "Traceback" not in written
    written += "".join(path.read_text("latin-1") for path in first.data_dir.glob("*.db*"))
    assert [secret for secret in SECRETS if secret in written] == []


def new_key(hosts, role="admin", models=("team-a.*", "shared")):
    """Its name, and a client of the second host that has it."""
    name = unique_name()
    made = hosts[0].http.post("/keys", json={"name": name, "role": role, "models": models})
    assert (made.status_code, made.headers["cache-control"]) == (201, "no-store"), made.text
    SECRETS.append(made.json()["key"])
    assert hosts[0].http.get("/models", headers=bearer(SECRETS[-1])).is_success
    client = hosts[1].client(headers=bearer(SECRETS[-1]))
    eventually(lambda: client.get("/models").is_success)
    return name, client


def every_request(model, build):
    """One for each operation, from its example, and others that name that model or build."""
    values = {"name": model, "version": "1", "build_id": build, "path": "docs.js", "region": "r"}
    file = {"file": ("model.onnx", scale(2).SerializeToString())}
    for path, operations in build_document(create_framework())["paths"].items():
        for method, operation in operations.items():
            content = operation.get("requestBody", {}).get("content", {})
            options = {"files": file} if content else {}
            if (body := content.get("application/json", {}).get("example")) is not None:
                options = {"json": body | {"model": model} if "model" in body else body}
            if (method, path) == ("post", "/models"):
                options["data"] = {"name": model}
            yield f"{method} {path}", path.format(**values), options
    for path in ("/builds", "/events"):
        yield f"get {path} by model", f"{path}?model={model}", {}
    yield "post by a key that made it", "/models", {"headers": {"Idempotency-Key": "run-1"}}
    own = f"/models/{OWN}"
    yield "patch its build", f"{own}/versions/1", {"json": {"active_build": build}}
    yield "patch its canary", own, {"json": {"canary": {"build": build, "share": 0.5}}}
    yield "post its promotion", f"{own}/versions/1/promote", {"json": {"build": build}}
    yield "post its rollback", f"{own}/rollback", {"json": {"build": build}}
    yield "post its comparison", f"{own}/compare", {"json": {"build": build}}


def answers(client, model, build):
    found = {}
    for name, path, options in every_request(model, build):
        response = client.request(name.split()[0], path, **options)
        found[name] = (response.status_code, response.text.replace(build, NO_BUILD))
    return found


def test_no_route_tells_a_limited_key_that_another_model_exists(hosts):
    first, second = hosts
    clients = [new_key(hosts, role)[1] for role in ("admin", "infer")]
    before = [answers(client, HIDDEN, NO_BUILD) for client in clients]
    for name, (_, text) in before[0].items():
        if re.search(r"{name}|{build_id}|/infer$|post /v1", name) and "/keys" not in name:
            assert json.loads(text)["code"] in ("unknown_model", "unknown_build"), (name, text)
    for listing in ("/models", "/builds", "/events", "/metrics", "/system", "/v2/models/stats"):
        assert OWN in before[0][f"get {listing}"][1]

    build = first.deploy(scale(2), name=HIDDEN, refit=True, headers={"Idempotency-Key": "run-1"})
    first.deploy(scale(2), name=HIDDEN_TOO, refit=True)
    for name in (HIDDEN, HIDDEN_TOO):
        eventually(lambda name=name: second.infer(name, ONES).is_success)
    state = second.http.get(f"/models/{HIDDEN}").json()
    for client, earlier in zip(clients, before, strict=True):
        assert answers(client, HIDDEN, build["id"]) == earlier
    assert second.http.get(f"/models/{HIDDEN}").json() == state
    assert HIDDEN in second.http.get("/metrics").text


def test_a_limited_key_runs_its_own_models_and_each_change_is_an_event(hosts):
    first, second = hosts
    (name, team), model = new_key(hosts), "team-a.events"
    infer_key, url = new_key(hosts, "infer")[1], f"/models/{model}"
    file = {"file": ("model.onnx", scale(2).SerializeToString())}

    def change(method, path, **options):
        response = team.request(method, path, **options)
        assert response.is_success, response.text
        return response

    headers = {"Idempotency-Key": "run-1", "X-Request-Id": "job-7"}
    upload = {"files": file, "data": {"name": model, "refit": True}, "headers": headers}
    build = change("POST", "/models?wait=true", **upload).json()["build"]
    assert change("POST", "/models", **upload).json()["version"] == 1
    log = log_of(first, build)
    assert "Reusing" in log
    assert set(re.findall("[0-9a-f]{32}", log)) <= {build["id"]}
    assert output(second.infer(model, ONES, infer_key))[0, 0] == 2
    refusal(infer_key.delete(url), 403, "forbidden")
    refusal(infer_key.post(f"{url}/rollback"), 403, "forbidden")
    refusal(team.post("/models", files=file), 403, "model_not_allowed")
    refusal(team.patch(url, json={"live_version": 9}), 404)

    change("POST", f"{url}/refit?wait=true", files=file, data={"stage": True})
    change("PATCH", url, json={"canary": {"version": 2, "share": 0.5}})
    change("POST", f"{url}/versions/2/promote")
    change("PATCH", url, json={"live_version": 1})
    change("PATCH", f"{url}/versions/1", json={"active_build": build["id"]})
    change("POST", f"/v2/repository{url}/unload")
    change("POST", f"/v2/repository{url}/load")
    again = change("POST", f"{url}/versions/1/builds", json={"backend": "tensorrt"})
    change("POST", f"{again.headers['location']}/cancel")
    change("DELETE", f"{url}/versions/2")
    change("DELETE", url)

    with enginesmith.Client(first.url, ADMIN, trust_env=False) as admin:
        events = list(admin.items("/events", limit=5, model=model))[::-1]
        assert list(admin.events(key=name))[::-1] == events
        assert {event["key"] for event in admin.events(OWN)} == {"env:1"}
    assert [(event["action"], event["version"]) for event in events] == [
        *(("uploaded", 1), ("refitted", 2), ("model_changed", None), ("promoted", 2)),
        *(("model_changed", None), ("version_changed", 1), ("unloaded", None), ("loaded", None)),
        *(("build_queued", 1), ("build_cancelled", 1), ("deleted", 2), ("deleted", None)),
    ]
    assert (events[0]["request_id"], events[0]["details"]["build"]) == ("job-7", build["id"])
    assert events[2]["details"]["canary"]["share"] == 0.5
    assert events[4]["details"] == {"live_version": 1}
    assert team.get("/events", params={"key": name}).json()["items"][::-1] == events


def test_a_revoked_key_ends_on_every_host_and_so_does_its_upload(hosts):
    first, second = hosts
    name, team = new_key(hosts)
    form = team.build_request(
        "POST", "/models", files={"file": ("shared.onnx", scale().SerializeToString())}
    )

    def slow_body():
        yield form.read()[:100]
        eventually(lambda: any(second.data_dir.glob("tmp/*upload*")))
        assert first.http.delete(f"/keys/{name}").status_code == 204
        refusal(first.http.get("/models", headers=team.headers), 401)
        yield form.read()[100:]

    refusal(team.post("/models", content=slow_body(), headers=form.headers), 401)
    eventually(lambda: second.infer(OWN, ONES, team).status_code == 401)
    refusal(first.http.get("/models/shared"), 404)
    refusal(first.http.delete(f"/keys/{name}"), 404, "unknown_key")
    (event,) = first.http.get("/events?limit=1").json()["items"]
    assert (event["action"], event["details"]) == ("key_revoked", {"name": name})


def test_only_an_admin_key_with_no_limit_manages_keys(hosts):
    (name, manager), body = new_key(hosts, " Admin ", None), {"name": unique_name()}
    for role, models in [("admin", ["*"]), ("infer", None)]:
        client = new_key(hosts, role, models)[1]
        for response in (
            client.get("/keys"),
            client.post("/keys", json=body),
            client.delete(f"/keys/{name}"),
        ):
            refusal(response, 403, "forbidden")
    made = manager.post("/keys", json=body).json()
    assert (made["role"], made["models"]) == ("infer", None)
    del made["key"]
    assert made in manager.get("/keys").json()["items"]
    refusal(manager.post("/keys", json=body), 409, "key_exists")
    for wrong, code in [
        ({"models": []}, "invalid_pattern"),
        ({"models": ["a", " "]}, "invalid_pattern"),
        ({"models": ["a|.*"]}, "invalid_pattern"),
        ({"models": ["*a*a*a*"]}, "invalid_pattern"),
        ({"models": "team-*"}, "invalid_request"),
        ({"model": ["team-*"]}, "invalid_request"),
        ({"role": "root"}, "invalid_request"),
        ({"name": "env:1"}, "invalid_name"),
    ]:
        refusal(manager.post("/keys", json={"name": "new"} | wrong), 422, code)


def test_the_commands(hosts):
    def run(*words, key=ADMIN, **options):
        return run_on(hosts[0].url, *words, key=key, **options)

    name = unique_name()
    secret = run("add-key", name, "--models", "team-a.m*, shared", "--models", "x").stdout.strip()
    assert [model["name"] for model in run("models", "--json", key=secret)["items"]] == [OWN]
    assert re.search(rf"{name} +infer +team-a.m\*,shared,x ", run("keys").stdout)
    run("add-key", "unset", "--models", "", status=2)
    run("keys", key=secret, status=5)
    run("revoke-key", name)
    run("models", key=secret, status=5)
    assert re.search(f"env:1 +key_revoked +- +name={name}", run("events", "--limit", 1).stdout)
    assert run("events", OWN, "--by", "env:1", "--json")["items"][0]["action"] == "uploaded"


def test_a_named_key_needs_no_database(hosts, request):
    if hosts[0] is hosts[1]:
        pytest.skip("SQLite is never away")
    team, postgres = new_key(hosts, "infer")[1], request.getfixturevalue("postgres")
    postgres.stop()
    try:
        eventually(lambda: "The database is not available" in hosts[1].log)
        assert output(hosts[1].infer(OWN, ONES, team))[0, 0] == 2
        refusal(hosts[1].infer(HIDDEN, ONES, team), 404)
    finally:
        postgres.start()


def test_the_first_key_closes_an_open_service_for_good(tmp_path):
    with Service(tmp_path, "--no-builder", environment=NO_GPU, workers=2) as service:
        body = {"name": "owner", "role": "admin"}
        refusal(service.http.post("/keys", json=body | {"models": ["a"]}), 409, "no_admin_key")
        owner = bearer(service.http.post("/keys", json=body).json()["key"])
        refusal(service.http.get("/models"), 401)
        refusal(service.http.delete("/keys/owner", headers=owner), 409, "no_admin_key")
        service.restart()
        refusal(service.http.get("/models"), 401)
        (event,) = service.http.get("/events", headers=owner).json()["items"]
        assert (event["action"], event["key"]) == ("key_created", None)
