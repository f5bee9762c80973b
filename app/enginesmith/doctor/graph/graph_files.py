"""Loads and saves graphs. A loaded file is only read: its weights are mapped in place."""

from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

# Protobuf stops at 2 GiB. Well below that, a single file already costs several copies in memory.
INLINE_LIMIT = 2**30
# Shape inference and TensorRT's parser read small constants, so those stay in the graph.
_SMALLEST_EXTERNAL = 1024
# From 4 on, weights need not be inputs. Every supported ONNX Runtime reads 11.
_IR_VERSIONS = (4, 11)


def load(path: Path) -> ir.Model:
    """Returns the graph in execution order, with only the inputs that a client must send."""
    proto = onnx.load(path, format="protobuf", load_external_data=False)
    proto.graph.initializer.extend(map(_dense, proto.graph.sparse_initializer))
    model = ir.from_proto(proto)
    ir.external_data.set_base_dir(model.graph, path.absolute().parent)
    model.ir_version = min(max(model.ir_version, _IR_VERSIONS[0]), _IR_VERSIONS[1])
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    for value in [value for value in model.graph.inputs if value.is_initializer()]:
        model.graph.inputs.remove(value)
    model.graph.sort()
    for graph in model.graphs():
        for node in graph:
            _map_attributes(node, path.absolute().parent)
    return model


def save(model: ir.Model, path: Path, inline_limit: int = INLINE_LIMIT) -> Path:
    """Writes one file or, for large weights, also `NAME.data` beside it. Both stand alone."""
    path.parent.mkdir(parents=True, exist_ok=True)
    weights = [value for graph in model.graphs() for value in graph.initializers.values()]
    tensors = [value.const_value for value in weights]
    inline = sum(tensor.nbytes for tensor in tensors if tensor is not None) <= inline_limit
    try:
        for value, tensor in zip(weights, tensors, strict=True):
            if isinstance(tensor, ir.ExternalTensor) and inline:
                value.const_value = _in_memory(tensor)
        ir.save(
            model,
            path,
            format="protobuf",
            external_data=None if inline else f"{path.name}.data",
            size_threshold_bytes=_SMALLEST_EXTERNAL,
        )
    finally:
        for value, tensor in zip(weights, tensors, strict=True):
            value.const_value = tensor
    return path


def remove(path: Path) -> None:
    """Deletes what `save` wrote."""
    path.unlink(missing_ok=True)
    path.with_name(f"{path.name}.data").unlink(missing_ok=True)


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    """Spells out a sparse weight, which onnx-ir would drop."""
    values, places = map(onnx.numpy_helper.to_array, (sparse.values, sparse.indices))
    dense = np.zeros(sparse.dims, values.dtype)
    dense.flat[places if places.ndim == 1 else np.ravel_multi_index(places.T, dense.shape)] = values
    return onnx.numpy_helper.from_array(dense, sparse.values.name)


def _map_attributes(node: ir.Node, folder: Path) -> None:
    # Only initializers move to the new weight file, so an attribute must carry its own data.
    for name, attribute in list(node.attributes.items()):
        if isinstance(attribute.value, ir.ExternalTensor):
            attribute.value.base_dir = folder
            node.attributes[name] = ir.AttrTensor(name, _in_memory(attribute.value))


def _in_memory(tensor: ir.ExternalTensor) -> ir.TensorProtocol:
    return ir.external_data.convert_tensors_from_external([tensor])[0]
