"""Deploys the examples as their models.toml declare them, and sends them files."""

import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx

from benchmarks.load import http_request
from benchmarks.pipeline_examples.folder import EXAMPLES
from enginesmith import Client
from tests.support.service import eventually


def deploy(service, prepared, example, replicas=1):
    """Builds the example's models at once, then its pipeline, and counts its ready replicas."""
    tables = tomllib.loads((EXAMPLES / example / "models.toml").read_text())["models"]
    pipeline, folder, client = tables.pop(example), prepared.path / example, Client(service.url)

    def build(name):
        client.upload(folder / tables[name].pop("file"), name=name, **tables[name])

    with ThreadPoolExecutor(len(tables)) as threads:
        list(threads.map(build, tables))
    data = [folder / name for name in pipeline["data"]]
    code = EXAMPLES / example / pipeline["file"]
    client.upload(code, name=example, uses=pipeline["uses"], data=data)
    client.update_model(example, replicas=replicas)

    def ready_replicas():
        engines = service.http.get("/system").json()["engines"]
        return sum(one["model"] == example and one["state"] == "ready" for one in engines)

    with suppress(AssertionError):  # Fewer replicas serve too.
        eventually(lambda: ready_replicas() == replicas, 15)
    return {"replicas": ready_replicas()}


def _form(example, file):
    part = {"ocr": "page", "whisper": "audio"}[example]
    return {"data": {"model": example, "timeout_ms": "300000"}, "files": {part: ("file", file)}}


def _outputs(service, example, file):
    response = service.http.post("/infer", **_form(example, file))
    assert response.is_success, response.text
    return {name: output["data"] for name, output in response.json()["outputs"].items()}


def read_page(service, file):
    return _outputs(service, "ocr", file)


def transcribe(service, file):
    return "".join(_outputs(service, "whisper", file)["text"])


def raw_request(example, file):
    """Returns the bytes of a request, for the load generator."""
    request = httpx.Request("POST", "/infer", **_form(example, file))
    return http_request("/infer", request.read(), {"Content-Type": request.headers["Content-Type"]})
