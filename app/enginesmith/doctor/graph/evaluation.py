"""Runs single nodes on ONNX Runtime, so that a rewrite can see real values and shapes."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir

from enginesmith.backends.onnxruntime import open_session, session_options
from enginesmith.core.tensors import DTYPES, Shape
from enginesmith.doctor.graph.editing import Unsupported, constant, label, subgraphs

# An array, or a list of arrays for a sequence.
Data = Any

_KEPT_SESSIONS = 512
# A larger attribute is data, which a kept session would hold on to.
_KEPT_NODE_BYTES = 2**14
# A session of one of these remembers its earlier runs.
_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")


def sources(node: ir.Node) -> list[ir.Value]:
    """Returns all that `node` reads, including what its subgraphs take from outside."""
    found = [value for value in node.inputs if value is not None]
    for graph in subgraphs(node):
        own = {*graph.inputs, *graph.initializers.values()}
        own |= {value for inner in graph for value in inner.outputs}
        found += [value for inner in graph for value in sources(inner) if value not in own]
    return list(dict.fromkeys(found))


class Evaluation:
    """The values of a graph for one set of inputs, each computed when it is first asked for."""

    def __init__(self, model: ir.Model, given: dict[ir.Value, Data] | None = None) -> None:
        self._model = model
        self.known = dict(given or {})

    def __getitem__(self, value: ir.Value) -> Data:
        pending = [value]
        while pending:
            wanted = pending[-1]
            node = wanted.producer()
            if wanted in self.known:
                pending.pop()
            elif (array := constant(wanted)) is not None:
                self.known[wanted] = array
            elif node is None:
                raise Unsupported(f"'{wanted.name}' has no value")
            elif missing := [source for source in sources(node) if source not in self.known]:
                pending += missing
            else:
                data = [self.known[source] for source in sources(node)]
                self.known |= run_node(self._model, node, data)
        return self.known[value]

    def output_shapes(self) -> list[Shape]:
        """Runs the whole graph for its outputs' shapes, and keeps no value for longer than it is
        needed."""
        graph = self._model.graph
        last_user = {value: node for node in graph for value in sources(node)}
        for node in graph:
            read = sources(node)
            self.known |= run_node(self._model, node, [self[value] for value in read])
            for value in read:
                if last_user[value] is node and not value.is_graph_output():
                    del self.known[value]
        return [getattr(self[value], "shape", ()) for value in graph.outputs]


def run_node(model: ir.Model, node: ir.Node, data: Sequence[Data]) -> dict[ir.Value, Data]:
    """Runs one node. `data` is in the order of `sources`."""
    if node.op_type == "Constant" and (stored := constant(node.outputs[0])) is not None:
        return {node.outputs[0]: stored}
    if node.op_type == "Cast" and data[0].dtype == DTYPES["BF16"]:  # Its arrays cannot be fed.
        return {node.outputs[0]: data[0].astype(ir.DataType(node.attributes["to"].value).numpy())}
    outputs = [value for value in node.outputs if value.name]
    feeds = dict(zip(sources(node), data, strict=True))
    names = {value: str(value.name) for value in (*feeds, *outputs)}
    proto = ir.serde.serialize_node(node)
    is_shared = not (subgraphs(node) or node.op_type.startswith(_RANDOM))
    if is_shared:  # Without their names, the nodes of one layer equal those of the next.
        names = {value: f"v{number}" for number, value in enumerate(names)}
        proto = onnx.NodeProto(
            op_type=proto.op_type,
            domain=proto.domain,
            attribute=proto.attribute,
            input=[names[value] if value else "" for value in node.inputs],
            output=[names.get(value, "") for value in node.outputs[: len(proto.output)]],
        )
    serialized = proto.SerializeToString()
    is_kept = is_shared and len(serialized) <= _KEPT_NODE_BYTES
    declared = tuple(_declare(names[value], value, item) for value, item in feeds.items())
    opsets = tuple(model.opset_imports.items())
    try:
        session = (_kept_session if is_kept else _session)(
            serialized, declared, opsets, model.ir_version
        )
        results = session.run(None, {names[value]: item for value, item in feeds.items()})
        return dict(zip(outputs, results, strict=True))
    except Exception as error:  # Its exceptions share no other base.
        raise Unsupported(f"ONNX Runtime cannot run '{label(node)}': {error}") from None


class _Input(NamedTuple):
    name: str
    element_type: int
    is_sequence: bool


def _declare(name: str, value: ir.Value, data: Data) -> _Input:
    if not isinstance(data, list):
        return _Input(name, onnx.helper.np_dtype_to_tensor_dtype(data.dtype), False)
    dtype = ir.DataType.from_numpy(data[0].dtype) if data else value.dtype or ir.DataType.FLOAT
    return _Input(name, int(dtype), True)


def _session(
    node: bytes, inputs: tuple[_Input, ...], opsets: tuple[tuple[str, int], ...], ir_version: int
) -> Any:
    """Opens a graph of one node, which takes inputs of any shape."""
    proto, helper = onnx.NodeProto.FromString(node), onnx.helper
    declare = {False: helper.make_tensor_value_info, True: helper.make_tensor_sequence_value_info}
    graph = helper.make_graph(
        [proto],
        "node",
        [declare[one.is_sequence](one.name, one.element_type, None) for one in inputs],
        [onnx.ValueInfoProto(name=name) for name in proto.output if name],
    )
    imports = [helper.make_opsetid(*pair) for pair in opsets]
    model = helper.make_model(graph, opset_imports=imports, ir_version=ir_version)
    options = session_options(as_written=True)
    options.intra_op_num_threads = 1  # A pool takes longer to start than most nodes to run.
    return open_session(model.SerializeToString(), options)


# Opening a session takes far longer than running most nodes.
_kept_session = functools.lru_cache(_KEPT_SESSIONS)(_session)
