"""Two API nodes and two workers, each with a folder of its own, on one Postgres."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass

import pytest

from tests.support import models
from tests.support.s3 import aws_variables
from tests.support.service import Service, Worker, eventually, output, refusal, unique_name


@dataclass
class Cluster:
    nodes: list
    workers: list
    stored: object


@pytest.fixture(scope="module", params=["folder", "s3"])
def cluster(request, postgres, tmp_path_factory):
    root = tmp_path_factory.mktemp("cluster")
    shared = {"database_url": postgres.new_database(), "default_backend": "onnxruntime"}
    if request.param == "s3":
        s3 = request.getfixturevalue("s3")
        shared |= {"blob_url": s3.new_url(), "environment": aws_variables(s3.port)}
    else:
        shared |= {"blob_url": root / "blobs"}

    def stored():
        if request.param == "s3":
            return s3.keys(shared["blob_url"])
        return {path.name for path in root.glob("blobs/*/*")}

    with ExitStack() as stack:
        # The workers and the first node migrate the empty database at the same time.
        workers = [stack.enter_context(Worker(root / f"worker{n}", **shared)) for n in range(2)]
        nodes = [
            stack.enter_context(Service(root / f"node{n}", "--no-builder", **shared))
            for n in range(2)
        ]
        eventually(lambda: len(nodes[0].http.get("/system").json()["workers"]) == 2)
        yield Cluster(nodes, workers, stored)
        for member in nodes + workers:
            assert "Traceback" not in member.log


def factor(node, name):
    """That of the version of `models.scale` that answers."""
    reply = node.infer(name, {"x": [[1, 1, 1, 1]]})
    return output(reply)[0, 0] if reply.status_code == 200 else None


def test_each_build_runs_once_and_serves_on_both_nodes(cluster):
    name, factors = unique_name(), [11, 12, 13, 14]

    def upload(k):
        reply = cluster.nodes[k % 2].upload(models.scale(k), name=name, wait=False)
        assert reply.status_code == 202, reply.text
        return reply.json()["build"]

    with ThreadPoolExecutor(4) as threads:
        builds = list(threads.map(upload, factors))
    assert sorted(build["version"] for build in builds) == [1, 2, 3, 4]

    for build in builds:
        assert cluster.nodes[0].finished(build["id"])["state"] == "succeeded"
        log = cluster.nodes[1].http.get(f"/builds/{build['id']}/logs").text
        assert log.count(f"Building {name} ") == 1

    def reported():
        ids = "|".join(build["id"] for build in builds)
        return [re.findall(f"Build ({ids}) succeeded", worker.log) for worker in cluster.workers]

    eventually(lambda: sum(map(len, reported())) >= len(builds))
    first, second = reported()
    assert sorted(first + second) == sorted(build["id"] for build in builds)

    newest = next(k for k, build in zip(factors, builds, strict=True) if build["version"] == 4)
    eventually(lambda: all(factor(node, name) == newest for node in cluster.nodes))
    assert cluster.nodes[0].http.delete(f"/models/{name}").status_code == 204


def test_an_upload_rollback_or_delete_on_one_node_holds_on_the_other(cluster):
    (one, other), name = cluster.nodes, unique_name()
    one.deploy(models.scale(2), name=name)
    eventually(lambda: factor(other, name) == 2)
    other.deploy(models.scale(3), name=name)
    eventually(lambda: factor(one, name) == 3)

    assert one.http.patch(f"/models/{name}", json={"live_version": 1}).status_code == 200
    eventually(lambda: factor(other, name) == 2)

    assert other.http.delete(f"/models/{name}/versions/1").status_code == 204
    eventually(lambda: factor(one, name) == 3)
    refusal(one.infer(name, {"x": [[1, 1, 1, 1]]}, version=1), 404, "unknown_version")

    assert cluster.stored()
    assert one.http.delete(f"/models/{name}").status_code == 204
    eventually(lambda: other.infer(name, {"x": [[1, 1, 1, 1]]}).status_code == 404)
    eventually(lambda: not other.http.get("/system").json()["engines"])
    eventually(lambda: not cluster.stored())
    eventually(lambda: not any(any(w.data_dir.glob("cache/blobs/*")) for w in cluster.workers))
