"""gRPC's inference messages, to and from the protocol's own types."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from tritonclient.grpc import service_pb2

from enginesmith.answering.tensor_output import binary_tensor, to_json
from enginesmith.api.codecs.json_body import read_as
from enginesmith.api.grpc.wire import InferRequest, Piece, delimited
from enginesmith.api.inference.call import Answer
from enginesmith.api.oip.plan import KEPT_HEADER_BYTES, KEPT_PLANS, Plan
from enginesmith.api.oip.request import OipRequest, malformed
from enginesmith.core.tensors import DATATYPES, Array, Shape
from enginesmith.tasks.serving import SentInput

# By datatype: its field among the typed contents. FP16 and BF16 have none.
_CONTENTS = {
    "BOOL": "bool",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint"),
    **{name: name.lower() for name in ("INT64", "UINT64", "FP32", "FP64", "BYTES")},
}
_EXAMPLE = "the protocol's ModelInferRequest"
_REPLY = service_pb2.ModelInferResponse
_KEPT_HEADS = 1024


def read_request(sent: InferRequest) -> tuple[Plan, dict[str, SentInput]]:
    """Returns the request's plan, and its inputs."""
    contents: list[Piece | Array] = [*sent.raw] or list(map(_typed_contents, sent.message.inputs))
    if sent.raw and len(sent.header) <= KEPT_HEADER_BYTES:
        plan = _kept_plan(sent.header, tuple(map(len, sent.raw)))
    else:
        described = [one if isinstance(one, np.ndarray) else len(one) for one in contents]
        plan = _read_plan(sent.message, described, is_raw=bool(sent.raw))
    binary = [
        None if isinstance(one, np.ndarray) else np.frombuffer(one, np.uint8) for one in contents
    ]
    return plan, plan.pair_inputs(binary)


def write_reply(message: Any, answer: Answer) -> list[Piece]:
    """Serializes a ModelInferResponse, in parts. Outputs are always raw, as Triton's are."""
    outputs, raw = [], []
    for name, array in answer.outputs.items():
        outputs.append((name, array.dtype, array.shape))
        raw += delimited(_REPLY.RAW_OUTPUT_CONTENTS_FIELD_NUMBER, [binary_tensor(array)])
    run = tuple(answer.describe_run().items())
    parts: list[Piece] = [_reply_head(message.model_name, answer.version, run, tuple(outputs))]
    if message.id:
        parts += delimited(_REPLY.ID_FIELD_NUMBER, [message.id.encode()])
    for name, value in answer.fields.items():
        parts += text_parameter(name, to_json(value))
    return parts + raw


def text_parameter(name: str, text: bytes) -> list[Piece]:
    """Serializes one parameter, which can be added to a serialized ModelInferResponse."""
    value = delimited(service_pb2.InferParameter.STRING_PARAM_FIELD_NUMBER, [text])
    # A map is a list of messages, each with a key as its field 1 and a value as its field 2.
    entry = delimited(1, [name.encode()]) + delimited(2, value)
    return delimited(_REPLY.PARAMETERS_FIELD_NUMBER, entry)


@functools.lru_cache(_KEPT_HEADS)
def _reply_head(
    model: str,
    version: int,
    run: tuple[tuple[str, object], ...],
    outputs: tuple[tuple[str, np.dtype[Any], Shape], ...],
) -> bytes:
    reply = _REPLY(model_name=model, model_version=str(version))
    for name, value in run:
        kind = "int64_param" if type(value) is int else "string_param"
        setattr(reply.parameters[name], kind, value)
    for name, dtype, shape in outputs:
        reply.outputs.add(name=name, datatype=DATATYPES[dtype], shape=shape)
    return bytes(reply.SerializeToString())


@functools.lru_cache(KEPT_PLANS)
def _kept_plan(header: bytes, sizes: tuple[int, ...]) -> Plan:
    return _read_plan(service_pb2.ModelInferRequest.FromString(header), sizes, is_raw=True)


def _read_plan(message: Any, contents: Sequence[Array | int], is_raw: bool) -> Plan:
    """Makes the plan for a request.

    `contents` has each input's values, or the size of its binary data.
    """
    if len(contents) != len(message.inputs):
        raise malformed(
            f"it has {len(message.inputs)} inputs and {len(contents)} raw_input_contents"
        )
    inputs = []
    for tensor, content in zip(message.inputs, contents, strict=True):
        if is_raw and tensor.contents.ListFields():
            raise malformed(f"input '{tensor.name[:80]}' has both raw and typed contents")
        entry = {"name": tensor.name, "datatype": tensor.datatype, "shape": list(tensor.shape)}
        parameters = _values(tensor.parameters)
        if isinstance(content, int):
            parameters["binary_data_size"] = content
        else:
            entry["data"] = content
        inputs.append(entry | {"parameters": parameters})
    outputs = [{"name": one.name, "parameters": _values(one.parameters)} for one in message.outputs]
    request = {"inputs": inputs, "outputs": outputs, "parameters": _values(message.parameters)}
    version = message.model_version or None
    return Plan(message.model_name, version, read_as(request, OipRequest, _EXAMPLE))


def _values(parameters: Any) -> dict[str, object]:
    kinds = {name: value.WhichOneof("parameter_choice") for name, value in parameters.items()}
    return {name: getattr(parameters[name], kind) for name, kind in kinds.items() if kind}


def _typed_contents(tensor: Any) -> bytes | Array:
    if (kind := _CONTENTS.get(tensor.datatype.upper())) is None:
        raise malformed(f"input '{tensor.name[:80]}', {tensor.datatype[:20]}, needs raw contents")
    values = getattr(tensor.contents, f"{kind}_contents")
    if kind == "bytes":
        return b"".join(len(value).to_bytes(4, "little") + value for value in values)
    wide = {"bool": bool, "fp32": np.float32, "fp64": np.float64, "uint64": np.uint64}
    return np.array(values, wide.get(kind, np.int64))
