"""Repeats an Attention's mask for each query. ONNX broadcasts it, and ONNX Runtime does not."""

from collections.abc import Collection

import numpy as np
from onnx import GraphProto, NodeProto, helper, numpy_helper

from enginesmith.doctor.graph.outline import Outline

_MASK = 3


def masks_of_one_row(outline: Outline) -> set[str]:
    """Names the masks that hold one row for several queries, as a mask of padded keys does."""
    masks = set()
    for node in (node for node in outline.nodes if _has_mask(node.proto)):
        queries, mask = (outline.shape(node.input(slot)) or () for slot in (0, _MASK))
        if mask[-2:-1] == (1,) != queries[-2:-1]:
            masks.add(node.input(_MASK))
    return masks


def repeat_for_each_query(graph: GraphProto, masks: Collection[str]) -> None:
    nodes = []
    for node in graph.node:
        for attribute in (one for one in node.attribute if one.HasField("g")):
            repeat_for_each_query(attribute.g, masks)
        if _has_mask(node) and node.input[_MASK] in masks:
            queries, one, shape, full = (
                f"{node.output[0]}__{part}" for part in ("queries", "one", "mask_shape", "mask")
            )
            ones = numpy_helper.from_array(np.ones(1, np.int64))
            nodes += [
                helper.make_node("Shape", node.input[:1], [queries], start=-2, end=-1),
                helper.make_node("Constant", [], [one], value=ones),
                helper.make_node("Concat", [queries, one], [shape], axis=0),
                helper.make_node("Expand", [node.input[_MASK], shape], [full]),
            ]
            node.input[_MASK] = full
        nodes.append(node)
    edited = GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(edited.node)


def _has_mask(node: NodeProto) -> bool:
    is_attention = node.op_type == "Attention" and node.domain in ("", "ai.onnx")
    return is_attention and any(node.input[_MASK : _MASK + 1])
