"""gRPC's inference messages, to and from the protocol's own types."""

from typing import Any

import numpy as np
from tritonclient.grpc import service_pb2

from enginesmith.answering.tensor_output import binary_tensor, to_json
from enginesmith.api.codecs.json_body import read_as
from enginesmith.api.grpc.wire import InferRequest, Piece, delimited
from enginesmith.api.inference.call import Answer
from enginesmith.api.oip.request import OipRequest, malformed
from enginesmith.core.tensors import DATATYPES, Array

# By datatype: its field among the typed contents. FP16 and BF16 have none.
_CONTENTS = {
    "BOOL": "bool",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint"),
    **{name: name.lower() for name in ("INT64", "UINT64", "FP32", "FP64", "BYTES")},
}
_EXAMPLE = "the protocol's ModelInferRequest"


def read_request(sent: InferRequest) -> tuple[OipRequest, Array]:
    """Returns the request, and the binary data that its inputs declare."""
    message, raw = sent.message, sent.raw
    if raw and len(raw) != len(message.inputs):
        raise malformed(f"it has {len(message.inputs)} inputs and {len(raw)} raw_input_contents")
    inputs, binary = [], []
    for index, tensor in enumerate(message.inputs):
        if raw and tensor.contents.ListFields():
            raise malformed(f"input '{tensor.name[:80]}' has both raw and typed contents")
        data = raw[index] if raw else _typed_contents(tensor)
        entry = {"name": tensor.name, "datatype": tensor.datatype, "shape": list(tensor.shape)}
        parameters = _values(tensor.parameters)
        if isinstance(data, np.ndarray):
            entry["data"] = data
        else:
            binary.append(data)
            parameters["binary_data_size"] = len(data)
        inputs.append(entry | {"parameters": parameters})
    outputs = [{"name": one.name, "parameters": _values(one.parameters)} for one in message.outputs]
    request = {"inputs": inputs, "outputs": outputs, "parameters": _values(message.parameters)}
    joined = binary[0] if len(binary) == 1 else b"".join(binary)
    return read_as(request, OipRequest, _EXAMPLE), np.frombuffer(joined, np.uint8)


def write_reply(message: Any, answer: Answer) -> list[Piece]:
    """Serializes a ModelInferResponse. Outputs are always raw, as Triton's are."""
    reply = service_pb2.ModelInferResponse(
        model_name=message.model_name, model_version=str(answer.version), id=message.id
    )
    for name, value in answer.describe_run().items():
        setattr(
            reply.parameters[name], "int64_param" if type(value) is int else "string_param", value
        )
    for name, value in answer.fields.items():
        reply.parameters[name].string_param = to_json(value).decode()
    raw = []
    for name, array in answer.outputs.items():
        reply.outputs.add(name=name, datatype=DATATYPES[array.dtype], shape=array.shape)
        raw += delimited(reply.RAW_OUTPUT_CONTENTS_FIELD_NUMBER, [binary_tensor(array)])
    return [reply.SerializeToString(), *raw]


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
