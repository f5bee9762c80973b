"""The Python client, against a real service."""

import hashlib
import json
import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import ml_dtypes
import numpy as np
import onnx
import pytest

import enginesmith
from enginesmith.client import connection, tensors
from enginesmith.core.tensors import DTYPES
from tests.support import models
from tests.support.pictures import colour_classifier
from tests.support.programs import ROOT
from tests.support.service import unique_name


@pytest.fixture
def client(service):
    with enginesmith.Client(service.url, trust_env=False) as made:
        yield made


@pytest.fixture
def saved(tmp_path):
    def save(model, **options):
        onnx.save(model, path := tmp_path / f"{unique_name()}.onnx", **options)
        return path

    return save


@contextmanager
def scripted_server(*replies):
    """Gives each (status, headers, body) in turn, and collects the requests' bodies."""
    bodies, script = [], iter(replies)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers.get("content-length", 0))))
            status, headers, body = next(script)
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body.encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"127.0.0.1:{server.server_port}", bodies
        finally:
            server.shutdown()


def test_it_loads_none_of_the_servers_libraries(service):
    name = service.deploy(models.scale())["model"]
    code = (
        f"import sys, enginesmith; client = enginesmith.Client('{service.url}', trust_env=False);"
        f"client.infer('{name}', {{'x': [[1, 2, 3, 4]]}}); print(*sys.modules)"
    )
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    heavy = "fastapi starlette pydantic uvicorn sqlalchemy onnx onnxruntime tensorrt_rtx PIL typer"
    assert "enginesmith.client" in loaded
    assert not loaded & set(heavy.split())


def test_the_docs_example_runs(service, monkeypatch, capsys):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/client.md").read_text(), re.DOTALL)[1]
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("no_proxy", "*")
    exec(example.replace("http://localhost:8000", service.url), scope := {})
    scope["client"].delete("classifier")
    assert re.fullmatch(r"\[\d\]\n", capsys.readouterr().out)


def test_a_model_from_upload_to_deletion(client, saved, tmp_path):
    x = {"x": np.ones((1, 4), np.float32)}
    first = client.upload(saved(models.scale(2)), dims={"N": [1, 2, 6]}, refit=True, sample=x)
    name, build = first["name"], first["build"]
    assert (build["state"], build["profiles"]["default"]["x"]["max"]) == ("succeeded", [6, 4])
    assert client.refit(name, saved(models.scale(3)))["version"] == 2
    assert client.infer(name, x)["y"].tolist() == [[3] * 4]
    assert client.infer(name, x, version=1, outputs="y", timeout_ms=60_000)["y"][0, 0] == 2
    assert client.update_model(name, live_version=1)["pinned"]
    assert client.infer_json(name, x)["version"] == 1
    assert client.update_version(name, 1, active_build=build["id"]) == client.version(name, 1)
    again = client.rebuild(name, 1, batching="off", wait=False)["build"]
    assert client.cancel(again["id"])["state"] == "cancelled"

    assert client.model(name) in client.models()
    assert [one["version"] for one in client.builds(name, ["succeeded"])] == [2, 1]
    assert list(client.logs(build["id"], follow=True))[-1].endswith("Succeeded.")
    engine = client.download(build["id"], tmp_path).read_bytes()
    assert hashlib.sha256(engine).hexdigest() == client.build(build["id"])["engine"]["sha256"]
    assert client.traffic(name)["requests"] == 3
    assert [one["requests"] for one in client.usage(name)["versions"]] == [2, 1]
    assert f'model="{name}"' in client.metrics()
    client.unload(name)
    client.load(name)
    assert name in [engine["model"] for engine in client.system()["engines"]]

    with pytest.raises(enginesmith.InvalidInput, match="not a name"):
        client.delete(f"{name}/versions/1")
    with pytest.raises(enginesmith.NotFound):
        client.delete(name, 0)
    client.delete(name)
    with pytest.raises(enginesmith.NotFound) as refused:
        client.infer(name, x)
    assert (refused.value.status, refused.value.code) == (404, "unknown_model")


def test_inputs_as_people_have_them(client, saved):
    name = client.upload(saved(models.masked_sum()))["name"]
    mask, x = [[True, False, True]], np.float32([[1, 2, 4]])
    for given in (x, x.tolist(), x.astype(">f8"), np.int8([[4, 2, 1]])[:, ::-1]):
        outputs = client.infer(name, {"x": given, "mask": mask})
        assert outputs["total"].tolist() == [[10]]
        assert (outputs["y"].dtype, outputs["y"].flags.writeable) == (np.float32, True)
    for wrong, code in [
        ({"x": x, "mask": [[0.5, 1, 1]]}, "wrong_type"),
        ({"x": [[1e300, 0, 0]], "mask": mask}, "wrong_type"),
        ({"x": [[1, 2], [3]], "mask": mask}, "invalid_tensor"),
        ({"x": [[None]], "mask": mask}, "invalid_tensor"),
        ({"x": x}, "missing_input"),
    ]:
        with pytest.raises(enginesmith.InvalidInput) as refused:
            client.infer(name, wrong)
        assert refused.value.code == code
    reply = client.infer_json(name, {"x": [[np.nan, 1]], "mask": [[1, 1]]}, outputs=["y"])
    assert reply["outputs"]["y"]["data"] == [["NaN", 2]]


def test_numpy_sizes_are_options_like_any_other(client, saved):
    name = client.upload(saved(models.scale()), dims={"N": np.array([1, 2, 6])})["name"]
    build = client.rebuild(name, 1, dims={"N": [1, 2, np.int64(7)]})["build"]
    assert build["profiles"]["default"]["x"]["max"] == [7, 4]
    with pytest.raises(ValueError, match="not JSON compliant"):
        client.rebuild(name, 1, tolerance=np.float32("nan"))


@pytest.mark.parametrize("method", ["infer", "infer_json"])
def test_a_bare_array_is_told_to_have_a_name(client, method):
    with pytest.raises(TypeError, match="by name"):
        getattr(client, method)("any", np.ones((1, 4)))


def test_inputs_take_the_types_of_the_build_that_is_named(client, saved):
    name = client.upload(saved(models.scale(2)))["name"]
    whole = models.graph("g (int32[N, 4] x) => (int32[N, 4] y) { y = Add(x, x) }")
    build = client.upload(saved(whole), name=name, stage=True)["build"]["id"]
    x = {"x": [[1, 2, 3, 4]]}
    for asked, dtype in ((None, np.float32), (build, np.int32)):
        y = client.infer(name, x, build=asked)["y"]
        assert (y.dtype, y.tolist()) == (dtype, [[2, 4, 6, 8]])
    with pytest.raises(TypeError, match="'verison'"):
        client.infer(name, x, verison=2)


def test_strings(client, saved):
    name = client.upload(saved(models.repeating()))["name"]
    assert client.infer(name, {"text": ["é", "", "a\0"]})["y"].tolist() == ["éé", "", "a\0a\0"]
    assert client.infer(name, {"text": np.array(["ab"])})["y"].tolist() == ["abab"]


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
@pytest.mark.parametrize("datatype", sorted(DTYPES.keys() - {"BYTES"}))
def test_every_type_and_shape_is_read_as_it_was_written(datatype, shape):
    array = np.random.default_rng(0).integers(0, 100, shape).astype(DTYPES[datatype])
    body, headers = tensors.encode_request({"x": tensors.as_array("x", array)}, {})
    headers[tensors.JSON_LENGTH] = str(int(headers[tensors.JSON_LENGTH]) + 1)
    read = tensors.decode_reply(body.replace(b"inputs", b"outputs", 1), headers)[0]["x"]
    assert (read.dtype, read.shape, read.tobytes()) == (array.dtype, shape, array.tobytes())
    assert tensors.converted(array, "BF16").dtype == ml_dtypes.bfloat16


def test_weights_beside_the_model_and_labels_from_a_list(client, saved):
    model = colour_classifier()
    weights = model.graph.initializer[0]
    weights.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weights), "w"))
    path = saved(model, save_as_external_data=True, size_threshold=0)
    build = client.upload(str(path), labels=["red", "green", "blue"])["build"]
    assert list(build["labels"].values()) == [3]


def test_a_failed_build_is_raised_with_its_findings(client, saved):
    with pytest.raises(enginesmith.InvalidInput) as refused:
        client.upload(saved(models.scale()), opt_shapes="z:1x4")
    assert refused.value.code == "build_failed"
    assert refused.value.details["build"]["findings"][0]["code"] == "unknown_input"
    with pytest.raises(enginesmith.ServiceError) as refused:
        client.call("PUT", "/models")
    assert (refused.value.status, refused.value.code) == (405, "method_not_allowed")


FULL = json.dumps({"error": "Full.", "code": "queue_full"})


def test_it_waits_as_told_and_sends_the_whole_upload_again(saved, monkeypatch):
    monkeypatch.setattr(connection.time, "sleep", (waits := []).append)
    past = {"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}
    replies = [
        (429, {"Retry-After": "2"}, FULL),
        (503, past, "<html>"),
        (202, {}, '{"version": 1}'),
    ]
    with scripted_server(*replies) as (url, bodies):
        path = saved(models.scale())
        assert enginesmith.Client(url, trust_env=False).upload(path) == {"version": 1}
    assert (2 <= waits[0] <= 2.5, waits[1:]) == (True, [0])
    assert len(set(bodies)) == 1
    assert path.read_bytes() in bodies[2]


@pytest.mark.parametrize(
    ("reply", "sent", "kind"),
    [
        ((429, {"Retry-After": "0"}, FULL), 3, enginesmith.Overloaded),
        ((429, {"Retry-After": "3600"}, FULL), 1, enginesmith.Overloaded),
        ((429, {"Retry-After": "soon"}, FULL), 1, enginesmith.Overloaded),
        ((503, {}, FULL), 1, enginesmith.Unavailable),
        ((502, {"Retry-After": "0"}, "<html>"), 1, enginesmith.Unreachable),
        ((200, {}, "<html>"), 1, enginesmith.Unreachable),
    ],
)
def test_when_it_gives_up(reply, sent, kind):
    with scripted_server(*[reply] * 3) as (url, bodies), pytest.raises(kind) as refused:
        enginesmith.Client(url, retries=2, trust_env=False).load("m")
    assert (len(bodies), type(refused.value)) == (sent, kind)
