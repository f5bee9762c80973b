"""Attention and MultiHeadAttention, in the form that TensorRT fuses: MatMul, Softmax, MatMul."""

import itertools

import numpy as np
import onnx_ir as ir

from enginesmith.doctor.graph.editing import (
    Editor,
    Type,
    Unsupported,
    attribute,
    constant,
    optional,
    rank_of,
    required,
    size_of,
    type_of,
)
from enginesmith.doctor.repairs.fused.layers import add, scale
from enginesmith.doctor.repairs.repair import Results, Rule


def attention_from(edit: Editor, node: ir.Node, parts: list[ir.Value], mask_at: int) -> Results:
    """The rest of Attention, after its projections. `past` follows the mask among the inputs."""
    if attribute(node, "do_rotary") or attribute(node, "past_present_share_buffer"):
        raise Unsupported("it rotates positions or shares its cache")
    query, key, value = (_heads(edit, node, part) for part in parts)
    is_plain = node.op_type == "Attention"
    if past := optional(node, 4 if is_plain else 8):
        old_key, old_value = (edit.op("Gather", past, edit.const(at, Type.INT64)) for at in (0, 1))
        key = edit.op("Concat", old_key, key, axis=2)
        value = edit.op("Concat", old_value, value, axis=2)
    bias = optional(node, 5) if is_plain else None
    dtype = type_of(required(node, 2 if not is_plain else 0))
    result = _attend(edit, node, query, key, value, optional(node, mask_at), bias, dtype)
    stacked = [edit.along("Unsqueeze", part, [0]) for part in (key, value)]
    return [result, edit.op("Concat", *stacked, axis=0)]


def thirds(edit: Editor, node: ir.Node, value: ir.Value, total: int) -> list[ir.Value]:
    """The query's, the key's and the value's part of the last axis."""
    ends = [0, *itertools.accumulate(attribute(node, "qkv_hidden_sizes", [total // 3] * 3))]
    stored = constant(value)
    return [
        edit.slice(value, -1, start, end) if stored is None else edit.const(stored[..., start:end])
        for start, end in itertools.pairwise(ends)
    ]


def _attention(edit: Editor, node: ir.Node) -> Results:
    data, weight, bias = required(node, 0), required(node, 1), optional(node, 2)
    total = size_of(weight, 1)
    parts = [edit.op("MatMul", data, part) for part in thirds(edit, node, weight, total)]
    if bias is not None:
        biases = thirds(edit, node, bias, total)
        parts = [add(edit, *pair) for pair in zip(parts, biases, strict=True)]
    return attention_from(edit, node, parts, mask_at=3)


def _multi_head(edit: Editor, node: ir.Node) -> Results:
    if optional(node, 8) or optional(node, 9):
        raise Unsupported("it shares its cache")
    parts = [required(node, index) for index in range(3)]
    # Keys and values that were cached come with their heads apart, and their bias added.
    is_split = [part.shape is not None and len(part.shape) == 4 for part in parts]
    if bias := optional(node, 3):
        width = size_of(bias, 0) // 3
        if parts[0].shape is not None and isinstance(parts[0].shape[-1], int):
            width = size_of(parts[0], -1)
        spans = (0, width), (width, 2 * width), (2 * width, size_of(bias, 0))
        parts = [
            part if split else add(edit, part, edit.slice(bias, 0, *span))
            for part, split, span in zip(parts, is_split, spans, strict=True)
        ]
    query, key, value = (
        part if split else _heads(edit, node, part)
        for part, split in zip(parts, is_split, strict=True)
    )
    if optional(node, 6):
        key = edit.op("Concat", required(node, 6), key, axis=2)
        value = edit.op("Concat", required(node, 7), value, axis=2)
    dtype = type_of(required(node, 0))
    result = _attend(edit, node, query, key, value, optional(node, 4), optional(node, 5), dtype)
    return [result, key, value]


def _heads(edit: Editor, node: ir.Node, value: ir.Value) -> ir.Value:
    split = edit.reshape(value, 0, 0, attribute(node, "num_heads"), -1)
    return edit.op("Transpose", split, perm=[0, 2, 1, 3])


def _attend(
    edit: Editor,
    node: ir.Node,
    query: ir.Value,
    key: ir.Value,
    value: ir.Value,
    mask: ir.Value | None,
    bias: ir.Value | None,
    dtype: Type,
) -> ir.Value:
    scores = edit.op("MatMul", query, edit.op("Transpose", key, perm=[0, 1, 3, 2]))
    if factor := attribute(node, "scale"):
        scores = scale(edit, scores, factor, dtype)
    else:
        width = edit.cast(edit.size(query, 3), Type.FLOAT)
        scores = edit.op("Div", scores, edit.cast(edit.op("Sqrt", width), dtype))
    scores = add(edit, scores, bias)

    def fill_unless(visible: ir.Value, fill: float) -> ir.Value:
        fill = max(fill, float(dtype.min))
        return edit.op("Where", visible, edit.const(0, dtype), edit.const(fill, dtype))

    keys = edit.count_to(edit.size(key, 2))
    if mask is not None:
        fill = attribute(node, "mask_filter_value", -10000.0)
        scores = add(edit, scores, fill_unless(_visible(edit, mask, keys, query), fill))
    if attribute(node, "unidirectional"):
        cached = edit.op("Sub", edit.size(key, 2), edit.size(query, 2))
        ends = add(edit, edit.count_to(edit.size(query, 2)), cached, edit.ints(1))
        earlier = edit.op("Less", keys, edit.reshape(ends, -1, 1))
        scores = add(edit, scores, fill_unless(earlier, float(np.finfo(np.float32).min)))
    mixed = edit.op("MatMul", edit.op("Softmax", scores, axis=3), value)
    return edit.reshape(edit.op("Transpose", mixed, perm=[0, 2, 1, 3]), 0, 0, -1)


def _visible(edit: Editor, mask: ir.Value, keys: ir.Value, query: ir.Value) -> ir.Value:
    """A mask is a flag per key, a flag per query and key, or each row's end and maybe start."""
    rank = rank_of(mask)
    if rank > 1:
        flags = edit.op("Greater", mask, edit.const(0, type_of(mask)))
        return flags if rank == 4 else edit.along("Unsqueeze", flags, [1, 2][: 4 - rank])
    shape = edit.op("Concat", edit.ints(-1), edit.size(query, 0), edit.ints(1, 1, 1), axis=0)
    bounds = edit.op("Reshape", edit.cast(mask, Type.INT64), shape)
    ends = edit.op("Gather", bounds, edit.const(0, Type.INT64))
    # With no second half, this sum is zero.
    starts = edit.op("Sub", edit.along("ReduceSum", bounds, [0], keepdims=0), ends)
    started = edit.op("Not", edit.op("Less", keys, starts))
    return edit.op("And", started, edit.op("Less", keys, ends))


RULES: dict[str, Rule] = {"Attention": _attention, "MultiHeadAttention": _multi_head}
