"""Reads a graph's constants, and puts new nodes in the place of old ones, for every rewrite.

New names come from the old node's name and a count, never from a weight's values, so the same
graph with other weights gets the same names.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from enginesmith.core.tensors import Array

Type = ir.DataType
END = 2**63 - 1


class Unsupported(Exception):
    """This form of the node has no rewrite."""


def nodes_of(model: ir.Model) -> list[ir.Node]:
    return list(model.graph.all_nodes())


def values_of(model: ir.Model) -> Iterator[ir.Value]:
    for graph in model.graphs():
        yield from graph.inputs
        yield from graph.initializers.values()
        for node in graph:
            yield from node.outputs


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    graphs = node.attributes.values()
    return [attr.as_graph() for attr in graphs if attr.type == ir.AttributeType.GRAPH]


def label(node: ir.Node) -> str:
    return node.name or next((value.name for value in node.outputs if value.name), node.op_type)


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    return default if found is None else found.value


def optional(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def required(node: ir.Node, index: int) -> ir.Value:
    value = optional(node, index)
    if value is None:
        raise Unsupported(f"input {index} is missing")
    return value


def constant(value: ir.Value | None) -> Array | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def required_constant(value: ir.Value | None) -> Array:
    array = constant(value)
    if array is None:
        raise Unsupported("an input must be constant")
    return array


def type_of(value: ir.Value) -> Type:
    if value.dtype is None:
        raise Unsupported(f"the type of '{value.name}' is unknown")
    return value.dtype


def rank_of(value: ir.Value) -> int:
    if value.shape is None:
        raise Unsupported(f"the rank of '{value.name}' is unknown")
    return len(value.shape)


def size_of(value: ir.Value, axis: int) -> int:
    size = value.shape[axis] if value.shape is not None else None
    if not isinstance(size, int):
        raise Unsupported(f"axis {axis} of '{value.name}' has no fixed size")
    return size


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


class Editor:
    """Adds nodes to a model, spelled as its opset wants them. At first they go at its end."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.opset = model.opset_imports.setdefault("", 17)
        self._names = {value.name for value in values_of(model)}
        self._names |= {node.name for node in nodes_of(model)}
        self._counts: dict[str, int] = {}
        self._graph = model.graph
        self._before: ir.Node | None = None
        self._after: ir.Node | None = None
        self._stem = ""

    def before(self, node: ir.Node) -> None:
        """Puts new nodes just before `node`, and names them after it."""
        assert node.graph is not None
        self._graph, self._stem = node.graph, label(node)
        self._before, self._after = node, None

    def after(self, value: ir.Value) -> None:
        """Puts new nodes where `value` first exists."""
        producer = value.producer()
        graph = producer.graph if producer is not None else value.graph
        assert graph is not None
        self._graph, self._stem = graph, value.name or ""
        self._before, self._after = next(iter(graph), None), producer

    def name(self, wanted: str) -> str:
        name = wanted
        while name in self._names:
            self._counts[wanted] = self._counts.get(wanted, 0) + 1
            name = f"{wanted}_{self._counts[wanted]}"
        self._names.add(name)
        return name

    def insert(self, node: ir.Node, name: str | None = None) -> ir.Node:
        node.name = self.name(name or f"{self._stem}/{node.op_type}")
        for value in node.outputs:
            value.name = self.name(f"{node.name}_output")
        if self._after is not None:
            self._graph.insert_after(self._after, node)
            self._after = node
        elif self._before is None:
            self._graph.append(node)
        else:
            self._graph.insert_before(self._before, node)
        return node

    def many(
        self, op: str, inputs: Sequence[ir.Value | None], count: int, **attributes: Any
    ) -> Sequence[ir.Value]:
        return self.insert(ir.node(op, inputs, attributes, num_outputs=count)).outputs

    def op(self, op: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        return self.many(op, inputs, 1, **attributes)[0]

    def const(self, data: Any, dtype: Type | None = None, name: str | None = None) -> ir.Value:
        name = self.name(name or f"{self._stem}/constant")
        tensor = ir.tensor(np.array(data, dtype.numpy() if dtype else None, order="C"), name=name)
        value = ir.val(name, tensor.dtype, ir.Shape(tensor.shape.numpy()), const_value=tensor)
        self._graph.register_initializer(value)
        return value

    def ints(self, *numbers: int) -> ir.Value:
        return self.const(numbers, Type.INT64)

    def cast(self, value: ir.Value, dtype: Type) -> ir.Value:
        if value.dtype == dtype:
            return value
        result = self.op("Cast", value, to=int(dtype))
        result.dtype = dtype
        return result

    def reshape(self, value: ir.Value, *shape: int) -> ir.Value:
        return self.op("Reshape", value, self.ints(*shape))

    def along(self, op: str, value: ir.Value, axes: Sequence[int], **attributes: Any) -> ir.Value:
        """Adds a reduction, Squeeze or Unsqueeze, whose axes older opsets hold as an attribute."""
        if self.opset >= (13 if op in ("Squeeze", "Unsqueeze", "ReduceSum") else 18):
            return self.op(op, value, self.ints(*axes), **attributes)
        return self.op(op, value, axes=list(axes), **attributes)

    def slice(self, value: ir.Value, axis: int, start: int, end: int = END) -> ir.Value:
        if self.opset < 10:
            return self.op("Slice", value, starts=[start], ends=[end], axes=[axis])
        return self.op("Slice", value, self.ints(start), self.ints(end), self.ints(axis))

    def size(self, value: ir.Value, axis: int) -> ir.Value:
        """Returns the size of one axis, as a tensor of one element."""
        return self.op("Gather", self.op("Shape", value), self.ints(axis))

    def count_to(self, size: ir.Value) -> ir.Value:
        """Counts from 0 up to a size that is held as a tensor of one element."""
        zero, one = self.const(0, Type.INT64), self.const(1, Type.INT64)
        return self.op("Range", zero, self.along("Squeeze", size, [0]), one)

    def positions(self, value: ir.Value, axis: int) -> ir.Value:
        """Numbers the places along one axis of `value`, from 0."""
        if self.opset < 11:  # It has no Range.
            return self.ints(*range(size_of(value, axis)))
        return self.count_to(self.size(value, axis))

    def leave_as(self, value: ir.Value, *dtypes: Type) -> ir.Value:
        """Adds casts behind a graph's output. The last takes its name, and must take its place."""
        self.after(value)
        result = functools.reduce(self.cast, dtypes, value)
        result.shape = value.shape
        value.name, result.name = self.name(f"{value.name}/wide"), value.name
        return result

    def clip(self, value: ir.Value, low: float, high: float, dtype: Type) -> ir.Value:
        if self.opset < 11:
            return self.op("Clip", value, min=float(low), max=float(high))
        return self.op("Clip", value, self.const(low, dtype), self.const(high, dtype))

    def replace(self, node: ir.Node, results: Sequence[ir.Value | None]) -> None:
        """Removes `node`. `results` take over its outputs, with their names and declarations."""
        padded = [*results, *[None] * len(node.outputs)]
        pairs = [pair for pair in zip(node.outputs, padded, strict=False) if is_used(pair[0])]
        if missing := [old.name for old, new in pairs if new is None]:
            raise Unsupported(f"its output '{missing[0]}' is used")
        self.before(node)
        made = f"{self._stem}/"
        for old, new in pairs:
            assert new is not None
            source = new.producer()
            is_fresh = source is not None and (source.name or "").startswith(made)
            if not is_fresh or new.is_graph_output() or new.name != _unclaimed(new):
                new = self.op("Identity", new)
            self.hand_over(old, new)
        self._graph.remove(node, safe=True)

    def hand_over(self, old: ir.Value, new: ir.Value) -> None:
        """Gives `new` the name, the declaration and all the users of `old`."""
        ir.convenience.replace_all_uses_with(old, new, replace_graph_outputs=True)
        old.name, new.name = self.name(f"{old.name}/replaced"), old.name
        new.type, new.shape = old.type or new.type, old.shape

    def inline(self, graph: ir.Graph, arguments: Sequence[ir.Value | None]) -> list[ir.Value]:
        """Copies the nodes of a subgraph to the present place, and returns its outputs."""
        copy = graph.clone(allow_outer_scope_values=True)
        for value in list(copy.initializers.values()):
            assert value.name is not None
            del copy.initializers[value.name]
            value.name = self.name(f"{self._stem}/{value.name}")
            self._graph.register_initializer(value)
        given = dict(zip(copy.inputs, arguments, strict=True))
        for formal, actual in given.items():
            for user, index in list(formal.uses()):
                user.replace_input_with(index, actual)
        results = [given.get(value) or value for value in copy.outputs]
        copy.outputs.clear()
        for node in list(copy):
            copy.remove(node)
            self.insert(node)
            for value in node.outputs:
                value.shape = None
        return results


def _unclaimed(value: ir.Value) -> str | None:
    """Returns the value's name, if it is still the one that it was made with."""
    source = value.producer()
    made = source is not None and (value.name or "").startswith(f"{source.name}_output")
    return value.name if made else None
