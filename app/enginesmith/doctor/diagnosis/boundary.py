"""A model's inputs and outputs as it declares them, and the faults in those declarations."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace

import onnx
from onnx import ModelProto, ValueInfoProto

from enginesmith.core.findings import Finding
from enginesmith.core.fixes import joined
from enginesmith.core.targets import Backend
from enginesmith.core.tensors import DATATYPES, TensorSpec
from enginesmith.doctor.diagnosis.causes import ON_ONNX_RUNTIME
from enginesmith.doctor.diagnosis.input_uses import index_bounds, sets_shapes, sets_structure
from enginesmith.doctor.graph.outline import Outline, shape_of, type_name
from enginesmith.doctor.refusal import listed

DATATYPE_OF = {
    int(onnx.helper.np_dtype_to_tensor_dtype(dtype)): name for dtype, name in DATATYPES.items()
}
_ADVICE = {
    "undefined": "Set its type.tensor_type.elem_type, for example to onnx.TensorProto.FLOAT.",
    "sequence": "Stack the items into one tensor, or make each its own input or output.",
    "map": "Use plain tensors. For scikit-learn, export the steps after DictVectorizer.",
    "optional": "Export the model with this value always present, or without it.",
}


def declared_inputs(model: ModelProto) -> list[ValueInfoProto]:
    """Returns the graph's inputs, without weights.

    Older files list their weights among the inputs.
    """
    weights = {tensor.name for tensor in model.graph.initializer}
    weights |= {sparse.values.name for sparse in model.graph.sparse_initializer}
    return [value for value in model.graph.input if value.name not in weights]


def input_specs(outline: Outline, optional: Collection[str] = ()) -> list[TensorSpec]:
    specs = []
    for value in declared_inputs(outline.model):
        spec = TensorSpec(value.name, DATATYPE_OF[value.type.tensor_type.elem_type], ())
        shape = shape_of(value.type) or ()
        names = tuple(dim.dim_param or None for dim in value.type.tensor_type.shape.dim)
        integer = spec.dtype.kind in "iu"
        is_shape_tensor = integer and len(shape) <= 1 and sets_shapes(outline, value.name)
        bounds = index_bounds(outline, value.name) if integer else None
        spec = TensorSpec(spec.name, spec.datatype, shape, names, is_shape_tensor, bounds)
        if spec.name in optional:
            spec = replace(spec, optional=True, is_shape_tensor=sets_structure(outline, spec.name))
        specs.append(spec)
    return specs


def output_types(outline: Outline) -> dict[str, str | None]:
    """Returns the outputs' types in order, with None where the graph does not say."""
    outputs = outline.model.graph.output
    return {value.name: DATATYPE_OF.get(value.type.tensor_type.elem_type) for value in outputs}


def boundary_errors(outline: Outline, backend: Backend) -> list[Finding]:
    inputs, outputs = declared_inputs(outline.model), outline.model.graph.output
    errors = [_type_error(outline, value, "Input") for value in inputs]
    errors += [_type_error(outline, value, "Output") for value in outputs if value.type.ByteSize()]
    if backend == "tensorrt":
        errors += [_string_error(value, "Input") for value in inputs]
        errors += [_string_error(value, "Output") for value in outputs]
    for name, count in Counter(value.name for value in inputs).items():
        if count > 1:
            message = f"Input '{name}' is declared {count} times."
            fix = "Delete the repeats from model.graph.input, or export with distinct input_names."
            errors.append(Finding("error", "duplicate_input", message, fix, input=name))
    if not inputs:
        message = "The graph has no inputs, so every request would get the same answer."
        fix = "Export it with example tensors as arguments; other arguments become constants."
        errors.append(Finding("error", "no_inputs", message, fix))
    if not outputs:
        ends = [name for name in outline.producers if not outline.consumers.get(name)]
        message = f"The graph marks no outputs. Its unused results are: {listed(ends)}."
        name = ends[-1] if ends else "NAME"
        kind = onnx.TensorProto.DataType.Name(outline.element_type(name) or onnx.TensorProto.FLOAT)
        value = f"onnx.helper.make_tensor_value_info({name!r}, onnx.TensorProto.{kind}, None)"
        fix = f"Mark one: model.graph.output.append({value})"
        errors.append(Finding("error", "no_outputs", message, fix))
    errors.append(_blocked_layout_error(outline))
    return [error for error in errors if error]


def declare_ranks(model: ModelProto, ranks: Mapping[str, int]) -> None:
    for value in model.graph.input:
        if value.name in ranks:
            value.type.tensor_type.shape.SetInParent()
            for _ in range(ranks[value.name]):
                value.type.tensor_type.shape.dim.add()


def forget_names(model: ModelProto, axes: Collection[tuple[str, int]]) -> None:
    """Removes these axes' names.

    Runtimes take axes of one name to be equal, so a name that misleads has to go.
    """
    for value in model.graph.input:
        for index, dim in enumerate(value.type.tensor_type.shape.dim):
            if (value.name, index) in axes:
                dim.ClearField("dim_param")
    del model.graph.value_info[:]
    for value in model.graph.output:
        for dim in value.type.tensor_type.shape.dim:
            dim.ClearField("dim_param")


def _blocked_layout_error(outline: Outline) -> Finding | None:
    """Refuses ONNX Runtime's NCHWc layout, which the reference would misread as an engine does."""
    node = next((one for one in outline.nodes if one.proto.domain == "com.microsoft.nchwc"), None)
    if node is None:
        return None
    return Finding(
        "error",
        "blocked_layout",
        "ONNX Runtime saved this file with its weights reordered for one kind of CPU. The file "
        "does not say which, and on another kind its answers are wrong with no error.",
        "Upload the export itself, or save it with graph_optimization_level=ORT_ENABLE_EXTENDED.",
        node=node.label,
        op=node.op,
    )


def _string_error(value: ValueInfoProto, side: str) -> Finding | None:
    if value.type.tensor_type.elem_type != onnx.TensorProto.STRING:
        return None
    return Finding(
        "error",
        "unsupported_io_type",
        f"{side} '{value.name}' holds strings, and TensorRT has no strings.",
        joined(ON_ONNX_RUNTIME, "For TensorRT, handle the strings in the client."),
        input=value.name if side == "Input" else None,
    )


def _type_error(outline: Outline, value: ValueInfoProto, side: str) -> Finding | None:
    kind = (value.type.WhichOneof("value") or "tensor").removesuffix("_type")
    if kind == "tensor":
        element_type = value.type.tensor_type.elem_type
        if element_type in DATATYPE_OF:
            return None
        kind = type_name(element_type) if element_type else "undefined"
    producer = outline.producers.get(value.name)
    source = f", made by node '{producer.label}' ({producer.op})," if producer else ""
    return Finding(
        "error",
        "unsupported_io_type",
        f"{side} '{value.name}'{source} has the type '{kind}'. Requests and replies carry only "
        "tensors of booleans, of strings, of 8- to 64-bit integers and of 16- to 64-bit floats.",
        _ADVICE.get(kind, "Declare it as float32, and cast inside the graph."),
        node=producer.label if producer else None,
        op=producer.op if producer else None,
        input=value.name if side == "Input" else None,
    )
