"""The console's files and the usage counters, with no browser."""

from pathlib import Path

import numpy as np
import pytest

import enginesmith
from tests.support import models
from tests.support.service import refusal

FOLDER = Path(enginesmith.__file__).parent / "console"
TYPES = {".html": "text/html", ".js": "javascript", ".css": "text/css", ".svg": "image/svg+xml"}


def test_every_file_is_served_under_the_policy(service):
    files = {f"/console/{path.relative_to(FOLDER)}": path for path in FOLDER.rglob("*.*")}
    for address, path in (files | {"/": FOLDER / "index.html"}).items():
        response = service.http.get(address)
        assert response.content == path.read_bytes()
        assert TYPES[path.suffix] in response.headers["content-type"]
        policy = response.headers["content-security-policy"]
        assert policy.startswith("default-src 'none'")
        assert "unsafe" not in policy
    again = service.http.get("/", headers={"If-None-Match": response.headers["etag"]})
    assert again.status_code == 304


@pytest.mark.parametrize("path", ["", "views", "none.js", "%2e%2e/settings.py", "%00", "a" * 5000])
def test_nothing_else_is_served(service, path):
    refusal(service.http.get(f"/console/{path}"), 404)


def test_usage_counts_what_every_api_process_answered(service):
    name = service.deploy(models.scale(), dims="N=1:2:4")["model"]
    assert service.http.get(f"/models/{name}/usage").json()["versions"] == []
    for rows, width in [(1, 4)] * 6 + [(3, 4), (1, 5)]:
        with service.client() as client:
            service.infer(name, {"x": np.ones((rows, width))}, client)

    usage = service.http.get(f"/models/{name}/usage").json()
    [version] = usage["versions"]
    assert (version["version"], version["requests"], version["rows"]) == (1, 7, 9)
    assert (version["runs"], version["profiles"]) == ({"1": 6, "3": 1}, {"default": 7})
    assert sum(version["failures"].values()) == 1
    for timings in (version["latency"], version["queue"], version["compute"]):
        assert len(timings["counts"]) == len(usage["bucket_seconds"]) + 1
        assert sum(timings["counts"]) == 7
    assert version["latency"]["seconds"] > version["compute"]["seconds"] > 0
    refusal(service.http.get("/models/no-such-model/usage"), 404, "unknown_model")
