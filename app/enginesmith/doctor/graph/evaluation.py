"""Runs single nodes on ONNX Runtime, so that a rewrite can see real values and shapes."""

from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir

from enginesmith.backends.onnxruntime import open_session, session_options
from enginesmith.core.tensors import DTYPES, Shape
from enginesmith.doctor.graph.editing import Unsupported, constant, label, subgraphs

# An array, or a list of arrays for a sequence.
Data = Any


def sources(node: ir.Node) -> list[ir.Value]:
    """All that `node` reads, including what its subgraphs take from outside."""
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
        """Run the whole graph, and keep no value for longer than it is needed."""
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
    """`data` is in the order of `sources`."""
    if node.op_type == "Constant" and (stored := constant(node.outputs[0])) is not None:
        return {node.outputs[0]: stored}
    if node.op_type == "Cast" and data[0].dtype == DTYPES["BF16"]:  # Its arrays cannot be fed.
        return {node.outputs[0]: data[0].astype(ir.DataType(node.attributes["to"].value).numpy())}
    feeds = {str(value.name): item for value, item in zip(sources(node), data, strict=True)}
    outputs = [value for value in node.outputs if value.name]
    graph = onnx.helper.make_graph(
        [ir.serde.serialize_node(node)],
        "node",
        [_declare(value, item) for value, item in zip(sources(node), data, strict=True)],
        [onnx.ValueInfoProto(name=value.name) for value in outputs],
    )
    opsets = [onnx.helper.make_opsetid(*pair) for pair in model.opset_imports.items()]
    proto = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=model.ir_version)
    options = session_options(as_written=True)
    options.intra_op_num_threads = 1  # A pool takes longer to start than most nodes to run.
    try:
        session = open_session(proto.SerializeToString(), options)
        return dict(zip(outputs, session.run(None, feeds), strict=True))
    except Exception as error:  # Its exceptions share no other base.
        raise Unsupported(f"ONNX Runtime cannot run '{label(node)}': {error}") from None


def _declare(value: ir.Value, data: Data) -> onnx.ValueInfoProto:
    name = str(value.name)
    if not isinstance(data, list):
        element = onnx.helper.np_dtype_to_tensor_dtype(data.dtype)
        return onnx.helper.make_tensor_value_info(name, element, None)
    dtype = ir.DataType.from_numpy(data[0].dtype) if data else value.dtype or ir.DataType.FLOAT
    return onnx.helper.make_tensor_sequence_value_info(name, int(dtype), None)
