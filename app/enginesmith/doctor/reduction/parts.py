"""Makes a model out of some of a graph's nodes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from enginesmith.core.tensors import DATATYPES
from enginesmith.doctor.graph import graph_files
from enginesmith.doctor.graph.editing import Type
from enginesmith.doctor.graph.evaluation import sources
from enginesmith.doctor.graph.operators import READS_SHAPE
from enginesmith.doctor.graph.shape_inference import infer
from enginesmith.doctor.repairs.functions import inline


@dataclass(frozen=True)
class Part:
    nodes: tuple[ir.Node, ...]
    inputs: tuple[ir.Value, ...]
    outputs: tuple[ir.Value, ...]


class Parts:
    """Cuts a graph into parts.

    `steps` are the nodes that work on data. An If, Loop or Scan is one step. Weights and arithmetic
    on shapes come along with the steps that read them, since TensorRT would treat them otherwise as
    inputs.
    """

    def __init__(self, path: Path) -> None:
        self.model = model = graph_files.load(path)
        inline(model, ())
        model.functions.clear()
        infer(model)
        self._reads = {node: sources(node) for node in model.graph}
        self._readers: dict[ir.Value, set[ir.Node]] = {}
        data, self.steps = set(model.graph.inputs), list[ir.Node]()
        for node in self._upstream(model.graph.outputs, set()):
            for value in self._reads[node]:
                self._readers.setdefault(value, set()).add(node)
            reads_data = node.op_type not in READS_SHAPE and data & set(self._reads[node])
            if reads_data or any(value.is_graph_output() for value in node.outputs):
                self.steps.append(node)
                data.update(node.outputs)

    def of_steps(self, numbers: Sequence[int]) -> Part:
        """Makes the part that holds these steps.

        It returns what the rest of the graph reads, so an unread result stays unread.
        """
        chosen = [self.steps[number] for number in numbers]
        inside, outputs = set(chosen), list[ir.Value]()
        for node in reversed(chosen):
            read = [v for v in node.outputs if v.is_graph_output() or v in self._readers]
            leaving = [v for v in read if v.is_graph_output() or self._readers[v] - inside]
            outputs[:0] = filter(_can_be_returned, leaving)
            if not any(v in outputs or self._readers.get(v, set()) & inside for v in read):
                inside.remove(node)
        return self._ending_in(outputs, set(self.steps) - inside)

    def before(self, values: Sequence[ir.Value]) -> Part:
        """Returns all that it takes to compute `values` from the graph's own inputs."""
        return self._ending_in(values, set())

    def to_model(self, part: Part) -> ir.Model:
        """Makes a copy, in which only the graph's own inputs have a shape."""
        read = dict.fromkeys(value for node in part.nodes for value in self._reads[node])
        view = ir.GraphView(
            part.inputs,
            part.outputs,
            nodes=part.nodes,
            initializers=[value for value in read if value.is_initializer()],
            opset_imports=self.model.opset_imports,
            name="part",
        )
        graph = view.clone()
        for value in (value for node in graph for value in node.outputs):
            value.shape = None
            if not value.is_graph_output():
                value.type = None  # Behind an unknown operator it was only a guess.
            elif value.type is None:
                value.dtype = Type.FLOAT
        return ir.Model(graph, ir_version=self.model.ir_version)

    def _ending_in(self, outputs: Sequence[ir.Value], left_out: set[ir.Node]) -> Part:
        nodes = self._upstream(outputs, left_out)
        read = dict.fromkeys(value for node in nodes for value in self._reads[node])
        inputs = [
            value
            for value in read
            if value.producer() in left_out or (value.name and value.is_graph_input())
        ]
        return Part(tuple(nodes), tuple(inputs), tuple(outputs))

    def _upstream(self, values: Iterable[ir.Value], left_out: set[ir.Node]) -> list[ir.Node]:
        pending, found = list(values), set()
        while pending:
            node = pending.pop().producer()
            if node in self._reads and node not in found and node not in left_out:
                found.add(node)
                pending += self._reads[node]
        return [node for node in self.model.graph if node in found]


def _can_be_returned(value: ir.Value) -> bool:
    if value.is_graph_output() or value.type is None:
        return True
    return isinstance(value.type, ir.TensorType) and value.type.dtype.numpy() in DATATYPES
