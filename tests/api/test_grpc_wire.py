"""Raw tensors that pass protobuf by must read as protobuf reads them."""

from types import SimpleNamespace

import numpy as np
import pytest
from google.protobuf.message import DecodeError
from tritonclient.grpc.service_pb2 import ModelInferRequest, ModelInferResponse

from enginesmith.api.grpc.tensors import read_request, write_reply
from enginesmith.api.grpc.wire import parse_infer_request
from enginesmith.core.errors import InvalidInput
from enginesmith.core.tensor_bytes import to_bytes
from enginesmith.core.tensors import DTYPES

UNKNOWN_NUMBER = b"\x48\x01"


def serialized(*raw, **fields):
    return ModelInferRequest(raw_input_contents=raw, **fields).SerializeToString()


def assert_read_alike(data):
    try:
        expected = ModelInferRequest.FromString(data)
    except DecodeError:
        with pytest.raises(InvalidInput):
            parse_infer_request(data)
    else:
        found = parse_infer_request(data)
        found.message.raw_input_contents[:] = map(bytes, found.raw)
        assert (found.message, found.size) == (expected, len(data))


def test_requests_in_any_order_and_damaged_ones():
    assert_read_alike(serialized(*(bytes([n % 256]) * n for n in (*range(300), 2**14, 2**21))))
    mixed = serialized(b"a" * 130) + serialized(b"", id="7") + UNKNOWN_NUMBER + serialized(b"c")
    for place in range(len(mixed) + 1):
        assert_read_alike(mixed[:place])
        for byte in (b"\x00", b"\x02", b"\x3a", b"\xff"):
            assert_read_alike(mixed[:place] + byte + mixed[place + 1 :])


def test_a_lone_raw_input_is_not_copied():
    data = serialized(bytes(16), inputs=[{"name": "x", "datatype": "FP32", "shape": [4]}])
    _, inputs = read_request(parse_infer_request(data))
    assert np.shares_memory(inputs["x"].binary, np.frombuffer(data, np.uint8))


def test_replies_of_every_type_and_layout():
    grid = np.arange(6000).reshape(2, 3000)
    arrays = [grid.astype(dtype) for dtype in DTYPES.values() if not dtype.hasobject]
    arrays += [grid.T, grid[0, ::2], grid[:0], np.array(1.5), np.array(["é", ""], object)]
    outputs = {str(n): array for n, array in enumerate(arrays)}
    answer = SimpleNamespace(version=1, outputs=outputs, fields={}, describe_run=dict)
    reply = ModelInferResponse.FromString(b"".join(write_reply(ModelInferRequest(), answer)))
    assert reply.raw_output_contents == [to_bytes(array) for array in arrays]
