"""Hugging Face's detectors take a mask of the pixels that are not padding. Here all are real."""

import numpy as np
from onnx import ModelProto, helper, numpy_helper

MASK = "pixel_mask"


def fill_mask(model: ModelProto, picture: str) -> None:
    """Replaces the mask with ones, at its own fixed size or at that of the NCHW `picture`."""
    graph = model.graph
    mask = next(value for value in graph.input if value.name == MASK)
    tensor = mask.type.tensor_type
    fixed = np.array([0, *(max(dim.dim_value, 0) for dim in tensor.shape.dim[1:])], np.int64)
    one = np.ones(1, helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    nodes = [helper.make_node("Shape", [picture], [f"{MASK}/0"])]
    steps = {"Gather": np.array([0, 2, 3]), "Mul": (fixed == 0).astype(np.int64), "Add": fixed}
    for op, operand in steps.items():
        value, before, name = numpy_helper.from_array(operand), nodes[-1].output[0], f"{MASK}/{op}"
        nodes.append(helper.make_node("Constant", [], [f"{name}_operand"], value=value))
        nodes.append(helper.make_node(op, [before, f"{name}_operand"], [name]))
    ones = numpy_helper.from_array(one)
    nodes.append(helper.make_node("ConstantOfShape", nodes[-1].output, [MASK], value=ones))
    for node in reversed(nodes):
        graph.node.insert(0, node)
    graph.input.remove(mask)
