"""Holds a graph without the values of its weights, which is cheap whatever the model's size."""

import ast
import contextlib
import functools
import math
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx.inliner
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, TypeProto

from enginesmith.core.tensors import FREE, Shape
from enginesmith.doctor.graph.model_file import check_files, external_files, read_model, tensors_of
from enginesmith.doctor.graph.operators import READS_SHAPE

_KEPT_ELEMENTS = 1024
_DATA_FIELDS = ("raw_data", "float_data", "double_data", "int32_data", "int64_data", "uint64_data")


@dataclass(frozen=True, eq=False)
class Node:
    proto: NodeProto
    index: int
    # The subgraph or function that holds it. None in the main graph.
    parent: str | None

    @property
    def op(self) -> str:
        return self.proto.op_type

    @property
    def label(self) -> str:
        """Its name or, for lack of one, what TensorRT calls it."""
        return self.proto.name or f"node_of_{next(iter(self.proto.output), self.index)}"

    @property
    def scope(self) -> str | None:
        return ", ".join(filter(None, (self._module(), self.parent))) or None

    def attribute(self, name: str, default: object = None) -> object:
        found = (one for one in self.proto.attribute if one.name == name and not one.ref_attr_name)
        return next(map(onnx.helper.get_attribute_value, found), default)

    def integer(self, name: str, default: int) -> int:
        value = self.attribute(name)
        return value if isinstance(value, int) else default

    def input(self, index: int) -> str:
        return self.proto.input[index] if index < len(self.proto.input) else ""

    def _module(self) -> str | None:
        """Finds the module's path, which PyTorch puts in the metadata or in the node's name."""
        for entry in self.proto.metadata_props:
            if entry.key == "pkg.torch.onnx.name_scopes":
                with contextlib.suppress(ValueError, SyntaxError, TypeError, LookupError):
                    return str(ast.literal_eval(entry.value[:4096])[-2]) or None
        return self.proto.name.rpartition("/")[0].strip("/").replace("/", ".") or None


class Outline:
    def __init__(self, path: Path) -> None:
        model = read_model(path, ModelProto)
        sizes = external_files(model)
        present = {name: path.parent / name for name in sizes if (path.parent / name).is_file()}
        check_files(sizes, present, [])
        self.path = path
        self.weight_files = sorted(set(present.values()))
        self.bytes = sum(file.stat().st_size for file in (path, *self.weight_files))
        self.model = _without_weights(model)

        self._flat = _inlined(self.model)
        self.nodes = list(_walk(self._flat.graph.node, None))
        self.constants = {tensor.name: tensor for tensor in self._flat.graph.initializer}
        self.producers: dict[str, Node] = {}
        self.consumers: dict[str, list[Node]] = defaultdict(list)
        for node in self.nodes:
            self.producers |= {name: node for name in node.proto.output if name}
            for name in dict.fromkeys(node.proto.input):
                self.consumers[name].append(node)
            value = node.attribute("value") if node.op == "Constant" else None
            if isinstance(value, TensorProto) and node.proto.output:
                self.constants[node.proto.output[0]] = value

    def written_nodes(self) -> list[Node]:
        """Returns the nodes as the file has them, with functions not inlined."""
        nodes = list(_walk(self.model.graph.node, None))
        for function in self.model.functions:
            nodes += _walk(function.node, f"function '{function.name}'")
        return nodes

    def opset(self) -> int | None:
        versions = (one.version for one in self.model.opset_import if one.domain in ("", "ai.onnx"))
        return next(versions, None)

    def shape(self, name: str) -> Shape | None:
        if name in self.constants:
            return tuple(self.constants[name].dims)
        return shape_of(self._types[name]) if name in self._types else None

    def element_type(self, name: str) -> int:
        if name in self.constants:
            return self.constants[name].data_type
        return self._types[name].tensor_type.elem_type if name in self._types else 0

    def element_types(self) -> set[int]:
        """Returns the types of its inputs, weights and casts."""
        types = {tensor.data_type for tensor in self.constants.values()}
        types |= {value.type.tensor_type.elem_type for value in self.model.graph.input}
        return types | {node.integer("to", 0) for node in self.nodes if node.op == "Cast"}

    def integers(self, name: str) -> list[int] | None:
        tensor = self.constants.get(name)
        if tensor is None or tensor.data_type not in (TensorProto.INT32, TensorProto.INT64):
            return None
        if tensor.data_location == TensorProto.EXTERNAL:
            return None
        try:
            return [int(value) for value in onnx.numpy_helper.to_array(tensor).flat]
        except ValueError:
            return None

    def describe(self, name: str) -> str:
        kind, shape = self.element_type(name), self.shape(name)
        sizes = ", ".join("?" if size == FREE else str(size) for size in shape or ())
        text = f"'{name}' {type_name(kind)} {'of unknown shape' if shape is None else f'[{sizes}]'}"
        return f"{text} (constant)" if name in self.constants else text

    def downstream(self, names: Iterable[str]) -> set[str]:
        """Returns `names`, and every value that is computed from their contents."""
        pending = list(names)
        reached = set(pending)
        while pending:
            for node in self.consumers.get(pending.pop(), ()):
                if node.op not in READS_SHAPE:
                    fresh = {*node.proto.output, *self._enclosing.get(node, ())} - reached - {""}
                    reached |= fresh
                    pending += fresh
        return reached

    @functools.cached_property
    def _enclosing(self) -> dict[Node, list[str]]:
        """For a node in a subgraph, the outputs of the main graph's node that holds it."""
        outputs: list[str] = []
        enclosing = {}
        for node in self.nodes:
            if node.parent is None:
                outputs = list(node.proto.output)
            else:
                enclosing[node] = outputs
        return enclosing

    def shapes_at(self, inputs: Mapping[str, Shape]) -> dict[str, Shape]:
        """Returns what can be inferred of all shapes, given those of the inputs."""
        found = ((name, shape_of(kind)) for name, kind in self._inferred(inputs).items())
        shapes = {name: shape for name, shape in found if shape is not None}
        return shapes | {name: tuple(tensor.dims) for name, tensor in self.constants.items()}

    def pools_fit(self, shapes: Mapping[str, Shape]) -> bool:
        """Tells whether, at these input shapes, each pooling window fits into what it pools.

        ONNX Runtime makes up an answer where one does not, and TensorRT has none.
        """
        pools = [node for node in self.nodes if node.op.endswith("Pool")]
        types = self._inferred(shapes) if any(n.attribute("kernel_shape") for n in pools) else {}
        for node in pools:
            sizes = shape_of(types.get(node.input(0), TypeProto())) or ()
            window, pads = node.attribute("kernel_shape"), node.attribute("pads", [0] * 16)
            is_padded = node.integer("ceil_mode", 0) or "SAME" in str(node.attribute("auto_pad"))
            if isinstance(window, list) and isinstance(pads, list) and not is_padded:
                sides = zip(sizes[2:], window, pads, pads[len(window) :], strict=False)
                if any(
                    0 <= size < needed - before - after for size, needed, before, after in sides
                ):
                    return False
        return True

    def norms_fit(self, shapes: Mapping[str, Shape]) -> bool:
        """Tells whether, at these input shapes, each instance norm has several values to a channel.

        PyTorch refuses a single one, and TensorRT compiles it and then cannot run it.
        """
        norms = [node for node in self.nodes if node.op == "InstanceNormalization"]
        known = self.shapes_at(shapes) if norms else {}
        return not any(set(known.get(node.input(0), ())[2:]) == {1} for node in norms)

    @functools.cached_property
    def _types(self) -> dict[str, TypeProto]:
        return self._inferred({})

    def _inferred(self, shapes: Mapping[str, Shape]) -> dict[str, TypeProto]:
        """Infers types from the inputs alone, as declared shapes are often wrong."""
        model = ModelProto()
        model.CopyFrom(self._flat)
        for value in model.graph.input:
            dims = value.type.tensor_type.shape.dim if value.name in shapes else []
            for dim, size in zip(dims, shapes.get(value.name, ()), strict=False):
                dim.dim_value = size
        del model.graph.value_info[:]
        for value in model.graph.output:
            if value.type.HasField("tensor_type"):
                value.type.tensor_type.ClearField("shape")
        with contextlib.suppress(Exception):  # Whatever it cannot infer stays unknown.
            model = onnx.shape_inference.infer_shapes(model, data_prop=True)
        graphs = [model.graph]
        graphs += (graph for node in _walk(model.graph.node, None) for _, graph in _graphs(node))
        values = (v for graph in graphs for v in (*graph.output, *graph.value_info, *graph.input))
        return {value.name: value.type for value in values}


def shape_of(kind: TypeProto) -> Shape | None:
    if not kind.tensor_type.HasField("shape"):
        return None
    dims = kind.tensor_type.shape.dim
    return tuple(max(dim.dim_value, FREE) if dim.HasField("dim_value") else FREE for dim in dims)


def type_name(element_type: int) -> str:
    if element_type not in TensorProto.DataType.values() or not element_type:
        return "of unknown type"
    name = TensorProto.DataType.Name(element_type).lower()
    return {"float": "float32", "double": "float64"}.get(name, name)


def edited_copy(path: Path, work_dir: Path, edit: Callable[[ModelProto], object]) -> Path:
    """Saves an edited copy, with copies of its weight files, as runtimes refuse links."""
    model = read_model(path, ModelProto)
    edit(model)
    folder = Path(tempfile.mkdtemp(prefix="copy-", dir=work_dir))
    for location in external_files(model):
        (folder / location).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path.parent / location, folder / location)
    copy = folder / f"{folder.name}.onnx"
    copy.write_bytes(model.SerializeToString())
    return copy


def with_outputs(path: Path, work_dir: Path, names: Collection[str]) -> Path:
    """Gives a graph that returns these values too."""

    def expose(model: ModelProto) -> None:
        for name in sorted({*names} - {value.name for value in model.graph.output}):
            model.graph.output.add().name = name

    return edited_copy(path, work_dir, expose) if names else path


def _without_weights(model: ModelProto) -> ModelProto:
    for tensor in tensors_of(model):
        if math.prod(tensor.dims) > _KEPT_ELEMENTS:
            for field in _DATA_FIELDS:
                tensor.ClearField(field)
            tensor.data_location = TensorProto.EXTERNAL
    # A message keeps its memory until it is dropped whole.
    return ModelProto.FromString(model.SerializeToString())


def _inlined(model: ModelProto) -> ModelProto:
    if model.functions:
        with contextlib.suppress(Exception):  # The runtime will say what is wrong with them.
            return onnx.inliner.inline_local_functions(model)
    return model


def _walk(nodes: Iterable[NodeProto], parent: str | None) -> Iterator[Node]:
    for index, proto in enumerate(nodes):
        node = Node(proto, index, parent)
        yield node
        for name, graph in _graphs(node):
            yield from _walk(graph.node, f"{name} of {node.op} '{node.label}'")


def _graphs(node: Node) -> Iterator[tuple[str, GraphProto]]:
    for attribute in node.proto.attribute:
        for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
            yield attribute.name, graph
