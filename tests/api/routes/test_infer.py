"""POST /infer: tensors in and out, and what is refused."""

import codecs
import io
import json
import socket
import threading
import time
from http.client import parse_headers
from itertools import pairwise

import numpy as np
import pytest

from benchmarks.load import http_request
from benchmarks.wire import Binary, Json
from enginesmith.api.http.connection import MAX_HEAD_BYTES
from tests.support import models
from tests.support.batches import connect, receive
from tests.support.service import npy, output, refusal

KINDS = {
    "b": ("bool", "BOOL"),
    "u8": ("uint8", "UINT8"),
    "i32": ("int32", "INT32"),
    "i64": ("int64", "INT64"),
    "u64": ("uint64", "UINT64"),
    "f16": ("float16", "FP16"),
    "f32": ("float", "FP32"),
    "f64": ("double", "FP64"),
}
ONES = {name: [[True, False]] if name == "b" else [[1, 0]] for name in KINDS}


@pytest.fixture(scope="module")
def doubler(shared_service):
    return shared_service.deploy(models.scale(2, "N, L"))["model"]


@pytest.fixture(scope="module")
def echo(shared_service):
    inputs = ", ".join(f"{kind}[N, 2] {name}" for name, (kind, _) in KINDS.items())
    outputs = ", ".join(f"{kind}[N, 2] {name}_out" for name, (kind, _) in KINDS.items())
    nodes = " ".join(f"{name}_out = Identity({name})" for name in KINDS)
    return shared_service.deploy(models.graph(f"g ({inputs}) => ({outputs}) {{ {nodes} }}"))[
        "model"
    ]


def post_npy(service, model, data, **options):
    return service.http.post(
        "/infer", data={"model": model, **options}, files={"x": ("x.npy", data)}
    )


def test_a_reply_names_what_answered(service, doubler):
    reply = service.infer(doubler, {"x": [[1, 2.5]]}).json()
    build = service.http.get(f"/models/{doubler}").json()["builds"][0]["id"]
    assert set(reply.pop("timing")) == {"queue_ms", "compute_ms"}
    assert reply == {
        "model": doubler,
        "version": 1,
        "build": build,
        "backend": "onnxruntime",
        "device": "cpu",
        "profile": "default",
        "batch_size": 1,
        "outputs": {"y": {"datatype": "FP32", "shape": [1, 2], "data": [[2, 5]]}},
    }


def test_every_type_keeps_its_extremes(service, echo):
    inputs = {
        "b": [[True, False]],
        "u8": [[0, 255]],
        "i32": [[-(2**31), 2**31 - 1]],
        "i64": [[-(2**63), 2**63 - 1]],
        "u64": [[0, 2**64 - 1]],
        "f16": [[65504, 0.5]],
        "f32": [["NaN", "-Infinity"]],
        "f64": [[1e300, "Infinity"]],
    }
    outputs = service.infer(echo, inputs).json()["outputs"]
    assert {name: outputs[f"{name}_out"]["data"] for name in KINDS} == inputs
    assert [tensor["datatype"] for tensor in outputs.values()] == [t for _, t in KINDS.values()]


def test_only_the_named_outputs_return(service, echo):
    assert list(service.infer(echo, ONES, outputs=["f32_out"]).json()["outputs"]) == ["f32_out"]
    assert "f32_out" in refusal(service.infer(echo, ONES, outputs=["z"]), 422, "unknown_output")


@pytest.mark.parametrize(
    ("name", "value", "code", "words"),
    [
        ("u8", [[256, 0]], "value_out_of_range", "0 to 255"),
        ("u8", [[-1, 0]], "value_out_of_range", "0 to 255"),
        ("i32", [[2**31, 0]], "value_out_of_range", "INT32"),
        ("i64", [[2**63, 0]], "value_out_of_range", "INT64"),
        ("i64", [[1e19, 0]], "value_out_of_range", "INT64"),
        ("i64", [[1.5, 0]], "wrong_type", "whole numbers"),
        ("i64", [["NaN", 0]], "wrong_type", "whole numbers"),
        ("b", [[2, 0]], "value_out_of_range", "0 to 1"),
        ("f16", [[70000, 0]], "value_out_of_range", "FP16"),
        ("f32", [[1e39, 0]], "value_out_of_range", "FP32"),
        ("f32", [["1", 0]], "wrong_type", "numbers"),
        ("f32", [[None, 0]], "wrong_type", "null"),
        ("f32", [[True, 0]], "wrong_type", "numbers"),
        ("f32", [[1, 2], [3]], "ragged_input", "ragged"),
        ("f32", [[1, [2]]], "ragged_input", "ragged"),
        ("f32", [[1, 2], 3], "ragged_input", "ragged"),
        ("f32", [1, 2], "wrong_rank", "batch dimension"),
        ("f32", 1, "wrong_rank", "rank 2"),
        ("f32", [[1, 2, 3]], "shape_outside_profile", "[1, 3]"),
        ("f32", [[1, 2], [3, 4]], "shape_mismatch", "f32"),
        ("f32", {"shape": [1, 2], "data": [1]}, "invalid_tensor", "2 values"),
        ("f32", {"shape": [-1, 2], "data": [1, 2]}, "invalid_shape", "shape"),
        ("f32", {"data": [1, 2]}, "invalid_tensor", "shape"),
        ("other", [[1, 2]], "unknown_input", "'f32' (FP32 [-1, 2])"),
    ],
)
def test_a_wrong_input_is_told_what_was_expected(service, echo, name, value, code, words):
    assert words in refusal(service.infer(echo, ONES | {name: value}), 422, code)


def test_a_missing_input_is_named(service, doubler):
    assert "'x' is missing" in refusal(service.infer(doubler, {}), 422, "missing_input")


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (b"", "invalid_json"),
        (b'{"model": "m", "inputs": {"x": [[NaN]]}}', "invalid_json"),
        (b"\xff\xfe{\x00}\x00", "invalid_json"),
        pytest.param(b"[" * 100_000, "invalid_json", id="deep"),
        (b"[]", "invalid_request"),
        (b'{"inputs": {}}', "invalid_request"),
        (b'{"model": "m", "inputs": {}, "profil": "a"}', "invalid_request"),
        (b'{"model": "m", "inputs": {}, "timeout_ms": 0}', "invalid_request"),
    ],
)
def test_a_malformed_body_is_refused(service, body, code):
    assert refusal(service.http.post("/infer", content=body), 422, code)


def test_unknown_names_are_not_found(service, doubler):
    assert "nothing" in refusal(service.infer("nothing", {}), 404, "unknown_model")
    assert "7" in refusal(service.infer(doubler, {"x": [[1]]}, version=7), 404, "unknown_version")


@pytest.mark.parametrize("length", [2, 40_000])
@pytest.mark.parametrize("content_type", [None, "application/x-www-form-urlencoded"])
def test_json_as_people_save_and_send_it(service, doubler, length, content_type):
    x = np.arange(length).reshape(1, -1) / 4
    text = json.dumps({"model": doubler, "inputs": {"x": x.tolist()}}, indent=1)
    body = codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode()
    headers = {"Content-Type": content_type} if content_type else {}
    assert np.array_equal(output(service.http.post("/infer", content=body, headers=headers)), 2 * x)


def test_a_chunked_body_is_read_whole(service, doubler):
    x = np.arange(200_000).reshape(2, -1)
    body = json.dumps(
        {"model": doubler, "inputs": {"x": {"shape": x.shape, "data": x.ravel().tolist()}}}
    )
    chunks = (body[start : start + 50_000].encode() for start in range(0, len(body), 50_000))
    assert np.array_equal(output(service.http.post("/infer", content=chunks)), 2 * x)


@pytest.mark.parametrize("length", [3, 30_000])
@pytest.mark.parametrize(
    "convert",
    [
        np.asfortranarray,
        lambda x: x.astype(">f4"),
        lambda x: x.astype(np.float64),
        lambda x: np.asfortranarray(x.astype(">i8")),
    ],
)
def test_npy_in_any_layout_gives_the_same_answer(service, doubler, convert, length):
    x = np.arange(2 * length, dtype=np.float32).reshape(2, length)
    outputs, headers = service.infer_arrays(doubler, {"x": convert(x)})
    assert outputs["y"].dtype == np.float32
    assert np.array_equal(outputs["y"], 2 * x)
    assert headers["enginesmith-backend"] == "onnxruntime"


def test_a_bad_npy_is_named_for_what_it_is(service, doubler):
    pickled = io.BytesIO()
    np.save(pickled, np.array([[{}]], dtype=object), allow_pickle=True)
    whole = npy(np.ones((1, 4), np.float32))
    assert "pickled" in refusal(post_npy(service, doubler, pickled.getvalue()), 422, "invalid_npy")
    assert "truncated" in refusal(post_npy(service, doubler, whole[:-1]), 422, "invalid_npy")
    assert "numpy.save" in refusal(post_npy(service, doubler, b"1,2,3"), 422, "invalid_npy")
    assert "numbers" in refusal(post_npy(service, doubler, npy(np.array([["a"]]))), 422)
    assert output(post_npy(service, doubler, whole, version=" 1 ", timeout_ms="60000")).shape == (
        1,
        4,
    )


def test_an_index_outside_its_table_is_refused(service):
    name = service.deploy(models.lookup())["model"]
    assert output(service.infer(name, {"ids": [[0, 3]]})).tolist() == [[10, 40]]
    assert "holds 4" in refusal(service.infer(name, {"ids": [[0, 4]]}), 422, "value_out_of_range")


def test_scalars_bf16_and_outputs_of_varying_size(service):
    model = models.graph("""
        g (float[4] x, float limit, bfloat16[2] half)
        => (int64[1, M] y, float most, bfloat16[2] z) {
            above = Greater(x, limit)
            y = NonZero(above)
            most = ReduceMax <keepdims = 0> (x)
            z = Identity(half)
        }""")
    name = service.deploy(model)["model"]
    for limit, found in ((1.5, [[1, 3]]), (9, [[]])):
        reply = service.infer(name, {"x": [1, 2, 0, 5], "limit": limit, "half": [1.5, -2]})
        assert output(reply).tolist() == found
        assert reply.json()["outputs"]["most"] == {"datatype": "FP32", "shape": [], "data": 5}
        assert reply.json()["outputs"]["z"] == {"datatype": "BF16", "shape": [2], "data": [1.5, -2]}


@pytest.mark.parametrize(
    ("sent", "status"),
    [(b"GET / HTTP/1.1\r\nX: " + b"a" * MAX_HEAD_BYTES, 431), (b"\x16\x03", 400)],
    ids=["endless", "tls"],
)
def test_a_broken_head_is_refused_in_the_usual_form(service, sent, status):
    with connect(service) as connection:
        connection.sendall(sent)
        assert refusal(receive(connection), status)


@pytest.mark.parametrize("seed", range(4))
def test_large_bodies_survive_pipelining_and_any_cutting(service, doubler, seed):
    random = np.random.default_rng(seed)
    arrays = [random.random((1, n), np.float32) for n in (3, 4030, 200_000, 1, 90_000)]
    wire = Binary(doubler, "y")
    sent = b"".join(http_request(*wire.encode({"x": array})) for array in arrays)
    cuts = [0, *sorted(random.integers(0, len(sent), 8 * seed)), len(sent)]
    with socket.create_connection(("127.0.0.1", service.port)) as connection:

        def send():
            for start, end in pairwise(cuts):
                connection.sendall(sent[start:end])
                time.sleep(0.002)

        threading.Thread(target=send).start()
        replies = connection.makefile("rb")
        for array in arrays:
            assert replies.readline().startswith(b"HTTP/1.1 200")
            body = replies.read(int(parse_headers(replies)["content-length"]))
            assert body.endswith((2 * array).tobytes())


@pytest.mark.parametrize("connection", ["Upgrade, HTTP2-Settings", "Upgrade, close"])
@pytest.mark.parametrize("length", [1, 100_000])
@pytest.mark.parametrize("wire", [Json, Binary])
def test_an_offer_to_upgrade_is_ignored(service, doubler, wire, length, connection):
    """`curl --http2` makes one with every request."""
    wire, offer = wire(doubler, "y"), {"Connection": connection, "Upgrade": "h2c"}
    for value in (1, 2, 3):
        path, body, headers = wire.encode({"x": np.full((1, length), value, np.float32)})
        response = service.http.post(path, content=body, headers=headers | offer)
        assert set(wire.decode(response.raise_for_status())) == {2 * value}
    pin = service.http.patch(f"/models/{doubler}", json={"live_version": 9}, headers=offer)
    assert refusal(pin, 404)


@pytest.mark.parametrize(
    ("request_", "words"),
    [
        ({"params": {"top_k": 1}}, "no query parameters"),
        ({"headers": {"Content-Encoding": "gzip"}}, "no compressed body"),
        ({"files": {"model": (None, "m"), "x": (None, "x.npy")}}, "-F x=@FILE"),
    ],
)
def test_a_slip_of_the_hand_is_named(service, request_, words):
    assert words in refusal(service.http.post("/infer", **request_), 422, "invalid_request")
