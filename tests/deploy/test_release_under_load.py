"""Two nodes on one database answer every request while a model is released and rolled back."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from tests.support import models
from tests.support.service import Service, eventually, output

NAME = "released"
FACTORS = {1: 2, 2: 3}


@pytest.fixture
def nodes(database_url, tmp_path):
    shared = {
        "database_url": database_url or f"sqlite:///{tmp_path}/shared.db",
        "blob_url": tmp_path / "blobs",
        "default_backend": "onnxruntime",
    }
    with ExitStack() as stack:
        running = [
            stack.enter_context(Service(tmp_path / "builds", **shared)),
            stack.enter_context(Service(tmp_path / "serves", "--no-builder", **shared)),
        ]
        yield running
        assert not any("Traceback" in node.log for node in running)


@contextmanager
def load(nodes):
    """Gives, for each node, the builds that have answered. Any failed or wrong answer raises."""
    stop, answered = threading.Event(), [[] for _ in nodes]

    def ask(place):
        with nodes[place].client() as client:
            while not stop.wait(0.01):
                reply = nodes[place].infer(NAME, {"x": [[1, 1, 1, 1]]}, client)
                assert output(reply)[0, 0] == FACTORS[reply.json()["version"]]
                answered[place].append(reply.json()["build"])

    with ThreadPoolExecutor(4) as threads:
        asking = [threads.submit(ask, place) for place in (0, 0, 1, 1)]

        def recent():
            for one in (one for one in asking if one.done()):
                one.result()
            return [Counter(builds[-40:]) for builds in answered]

        try:
            yield recent, answered
        finally:
            stop.set()
        for one in asking:
            one.result()


def test_no_request_fails(nodes):
    one, other = nodes
    first = one.deploy(models.scale(2), name=NAME)["id"]
    eventually(lambda: other.infer(NAME, {"x": [[1, 1, 1, 1]]}).status_code == 200)

    def change(node, method, path="", **body):
        reply = node.http.request(method, f"/models/{NAME}{path}", json=body)
        assert reply.is_success, reply.text
        return reply.json()

    def copies(node):
        usage = node.http.get(f"/models/{NAME}/usage").json()["versions"]
        return sum(version["trials"].get("shadow", {}).get("answered", 0) for version in usage)

    with load(nodes) as (recent, answered):

        def both_answer_from(*builds):
            eventually(lambda: all(counts.keys() == set(builds) for counts in recent()))

        second = other.deploy(models.scale(3), name=NAME, stage="true")["id"]
        change(one, "PATCH", shadow={"version": 2})
        eventually(lambda: recent() and all(copies(node) for node in nodes))
        assert {build for builds in answered for build in builds} == {first}

        change(other, "PATCH", shadow=None, canary={"version": 2, "share": 0.5})
        both_answer_from(first, second)
        assert change(one, "POST", "/versions/2/promote")["canary"] is None
        both_answer_from(second)

        third = change(other, "POST", "/versions/2/builds?wait=true", stage=True)["build"]["id"]
        assert all(third not in builds for builds in answered)
        change(one, "POST", "/versions/2/promote")
        both_answer_from(third)

        change(other, "PATCH", live_version=1)
        both_answer_from(first)
    assert all(node.http.get(f"/models/{NAME}").json()["failed_canary"] is None for node in nodes)
