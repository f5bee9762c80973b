"""The bytes of the Open Inference Protocol, where stock clients do not reach."""

import asyncio
import gzip
import json
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from enginesmith.api.budget import Holding, MemoryBudget
from enginesmith.api.oip.classification import MAX_CLASSES, classify
from enginesmith.api.oip.compression import choose_coding, read_decompressed
from enginesmith.api.oip.inputs import RawInput
from enginesmith.core.errors import InvalidInput, Overloaded, TooLarge
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import DTYPES, TensorSpec
from tests.support import models
from tests.support.service import refusal

LENGTH = "Inference-Header-Content-Length"
X = {"name": "x", "datatype": "FP32", "shape": [1, 4]}
PLAIN = json.dumps({"inputs": [X | {"data": [1, 2, 3, 4]}]}).encode()


@pytest.fixture(scope="module")
def url(shared_service):
    return f"/v2/models/{shared_service.deploy(models.scale())['model']}/infer"


def binary(document, data):
    text = json.dumps(document).encode()
    return {"content": text + data, "headers": {LENGTH: str(len(text))}}


def sized(size):
    return {"inputs": [X | {"parameters": {"binary_data_size": size}}]}


def test_nested_data_null_parameters_and_foreign_ones(service, url):
    inputs = [X | {"data": [[1, 2, 3, 4]], "parameters": {"content_type": "np"}}]
    for parameters in (None, {"sequence_id": 0, "sequence_start": False, "trace": "a"}):
        reply = service.http.post(url, json={"inputs": inputs, "parameters": parameters}).json()
        assert reply["outputs"] == [X | {"name": "y", "data": [2, 4, 6, 8]}]


def test_raw_body(service, url):
    rows = np.arange(8, dtype="<f4")
    response = service.http.post(url, content=rows.tobytes(), headers={LENGTH: "0"})
    length = int(response.headers[LENGTH])
    assert json.loads(response.content[:length])["outputs"][0]["shape"] == [2, 4]
    assert response.content[length:] == (rows * 2).tobytes()
    ragged = service.http.post(url, content=bytes(20), headers={LENGTH: "0"})
    assert "multiple of 16 bytes" in refusal(ragged, 422)


def test_requests_with_one_header_are_each_told_of_their_own_run(service):
    name = service.deploy(models.scale())["model"]

    def described(rows):
        request = {"content": bytes(16 * rows), "headers": {LENGTH: "0"}}
        response = service.http.post(f"/v2/models/{name}/infer", **request)
        head = json.loads(response.content[: int(response.headers[LENGTH])])
        return head["model_version"], head["parameters"]["batch_size"], head["outputs"][0]["shape"]

    for rows in (1, 2, 1):
        assert described(rows) == ("1", rows, [rows, 4])
    service.deploy(models.scale(3), name=name)
    assert described(1) == ("2", 1, [1, 4])


@pytest.mark.parametrize(
    ("shape", "batchable", "settled"),
    [
        ((-1, -1), True, (1, 6)),
        ((-1, 2, -1), True, (1, 2, 3)),
        ((2, 3), False, (2, 3)),
        ((-1, -1), False, None),
        ((-1, -1, -1), True, None),
        ((5,), False, None),
    ],
)
def test_a_raw_body_settles_one_free_axis(shape, batchable, settled):
    signature = Signature([TensorSpec("x", "INT16", shape)], [], [], batchable)
    body = np.zeros(12, np.uint8)
    if settled:
        array = RawInput(body).tensor(signature.inputs[0], signature)
        assert array.shape == settled
        assert np.shares_memory(array, body)
    else:
        with pytest.raises(InvalidInput):
            RawInput(body).tensor(signature.inputs[0], signature)


@pytest.mark.parametrize(
    ("sent", "text"),
    [
        (binary(sized(16), bytes(12)), "has 12 bytes of binary data, but its inputs declare 16"),
        (binary(sized(12), bytes(12)), "needs 16 bytes"),
        (binary(sized(16), bytes(20)), "20 bytes of binary data"),
        ({"json": sized(16)}, "has 0"),
        ({"content": PLAIN, "headers": {LENGTH: "9999"}}, "longer than the body"),
        ({"content": PLAIN, "headers": {LENGTH: "-1"}}, "not a number"),
        ({"json": {"inputs": [X]}}, "either 'data' or"),
        ({"json": {"inputs": [X | {"data": [0] * 4}] * 2}}, "listed twice"),
        ({"json": {"inputs": [X | {"name": "z", "data": [1, 2, 3, 4]}]}}, "no input 'z'"),
        ({"json": {"inputs": []}}, "'x' is missing"),
        ({"json": {"inputs": [X | {"datatype": "FP64", "data": []}]}}, "expects FP32"),
        ({"content": PLAIN, "headers": {"Content-Encoding": "gzip"}}, "not valid gzip"),
        ({"content": gzip.compress(PLAIN)[:-9], "headers": {"Content-Encoding": "gzip"}}, "short"),
        ({"content": gzip.compress(PLAIN) * 2, "headers": {"Content-Encoding": "GZIP"}}, "follow"),
    ],
)
def test_malformed_requests_name_their_fault(service, url, sent, text):
    assert text in refusal(service.http.post(url, **sent), 422)


def test_an_unknown_encoding_is_refused(service, url):
    response = service.http.post(url, content=PLAIN, headers={"Content-Encoding": "br"})
    assert "'br'" in refusal(response, 415, "unsupported_encoding")


@pytest.mark.parametrize("accepted", ["gzip", "deflate", "identity"])
def test_replies_are_compressed_as_accepted(service, url, accepted):
    inputs = [X | {"shape": [200, 4], "data": [1] * 800}]
    response = service.http.post(
        url, json={"inputs": inputs}, headers={"Accept-Encoding": accepted}
    )
    assert response.headers.get("content-encoding", "identity") == accepted
    assert response.json()["outputs"][0]["data"] == [2] * 800


def test_choice_of_coding():
    assert choose_coding(b"br, GZip;q=0.5") == b"gzip"
    assert choose_coding(b"gzip; q=0.0, deflate") == b"deflate"
    assert choose_coding(b"gzip;q=0, zstd") is None


def decompressed(sent, limit, budget):
    hold = Holding(budget).add

    async def read_body(_limit, _seconds):
        hold(len(sent))
        return np.frombuffer(sent, np.uint8)

    http = SimpleNamespace(read_body=read_body, hold=hold)
    return asyncio.run(read_decompressed(http, b"deflate", limit, 60)).tobytes()


@given(st.sampled_from([0, 1, 2**14, 2**14 + 2**20, 2**21]), st.integers(0, 2), st.booleans())
def test_decompression_is_exact_up_to_its_limit_and_counted(size, more, noisy):
    body = np.random.default_rng(0).bytes(size + more) if noisy else bytes(size + more)
    sent, budget = zlib.compress(body, 1), MemoryBudget(2**30, "data")
    assert decompressed(sent, max(len(body), len(sent)), budget) == body
    assert budget.used == len(sent) + len(body)
    with pytest.raises(TooLarge):
        decompressed(sent, len(body) - 1, budget)


def test_decompression_stops_at_the_limit_and_at_the_budget():
    sent, budget = zlib.compress(bytes(2**25)), MemoryBudget(2**23, "data")
    with pytest.raises(TooLarge):
        decompressed(sent, 2**22, budget)
    assert budget.used <= 2**22 + len(sent)
    with pytest.raises(Overloaded):  # As the first request still holds its part.
        decompressed(sent, 2**30, budget)


@pytest.mark.parametrize(
    ("datatype", "values", "expected"),
    [
        ("FP16", [np.nan, -1, 0.5], ["0.500000:2", "-1.000000:1", "nan:0"]),
        ("BF16", [1, 3, 3], ["3.000000:1", "3.000000:2", "1.000000:0"]),
        ("UINT64", [0, 2**64 - 1, 5], [f"{2**64 - 1}:1", "5:2", "0:0"]),
        ("INT8", [-128, 127, 0], ["127:1", "0:2", "-128:0"]),
        ("BOOL", [False, True, False], ["1:1", "0:0", "0:2"]),
    ],
)
def test_classification_of_every_kind_of_number(datatype, values, expected):
    array = np.array([values], DTYPES[datatype])
    assert classify(array, "y", Signature([], [], [], batchable=True), 9) == ((1, 3), expected)
    assert classify(array, "y", Signature([], [], []), 1) == ((1,), expected[:1])


def test_classification_is_bounded():
    with pytest.raises(InvalidInput, match="at most"):
        classify(np.zeros(MAX_CLASSES + 1), "y", Signature([], [], []), 2**40)


def test_a_model_that_cannot_batch_keeps_its_first_dimension(service):
    model = service.deploy(models.scale(shape="2, 4"))["model"]
    config = service.http.get(f"/v2/models/{model}/config").json()
    assert (config["max_batch_size"], config["input"][0]["dims"]) == (0, [2, 4])
    assert "dynamic_batching" not in config
    refusal(service.http.get(f"/v2/models/{model}/versions/v1"), 404, "unknown_version")


@pytest.mark.parametrize(
    ("shape", "sizes", "dims", "layout"),
    [
        ("N, 3, H, W", "N=1:1:2,H=4,W=5", [3, 4, 5], "FORMAT_NCHW"),
        ("N, H, W, 1", "N=1:1:2,H=4,W=4:5:6", [4, -1, 1], "FORMAT_NHWC"),
        ("N, 2, H, W", "N=1:1:2,H=4,W=5", [2, 4, 5], "FORMAT_NONE"),
    ],
)
def test_clients_learn_the_layout_and_the_sizes_that_the_profile_fixes(
    service, shape, sizes, dims, layout
):
    route = f"/v2/models/{service.deploy(models.scale(shape=shape), dims=sizes)['model']}"
    (config,) = service.http.get(f"{route}/config").json()["input"]
    assert service.http.get(route).json()["inputs"][0]["shape"] == [-1, *dims]
    assert (config["dims"], config["format"]) == (dims, layout)
    body = np.ones([5 if size == -1 else size for size in dims], np.float32).tobytes()
    assert service.http.post(f"{route}/infer", content=body, headers={LENGTH: "0"}).is_success
