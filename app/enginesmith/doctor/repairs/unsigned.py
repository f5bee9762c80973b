"""Computes with uint64 values that travel as int64, where those from 2**63 up look negative.

Sums, products and moves give the same bits in both types. The operators here do not.
"""

import onnx_ir as ir

from enginesmith.doctor.graph.editing import Editor, Type, Unsupported, required

# By operator: how many of its inputs are values to order. None stands for all.
_ORDERING = {
    **dict.fromkeys(("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Min", "Max", "Clip")),
    **dict.fromkeys(("ArgMax", "ArgMin", "ReduceMax", "ReduceMin", "TopK"), 1),
}
_NO_REWRITE = ("Pow", "ReduceMean", "ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp")


def depends_on_sign(node: ir.Node) -> bool:
    """Tells whether a node reads uint64 values otherwise than int64 ones.

    Call it while the node still has its uint64 types.
    """
    types = [value.dtype for value in (*node.inputs[:1], node.outputs[0]) if value is not None]
    if node.op_type in ("Cast", "CastLike"):
        return Type.UINT64 in types and any(one and one.is_floating_point() for one in types)
    signed = (*_ORDERING, *_NO_REWRITE, "Div", "Mod", "Abs", "Sign")
    return types[0] == Type.UINT64 and node.op_type in signed


def as_unsigned(edit: Editor, node: ir.Node) -> None:
    """Replaces a node that `depends_on_sign`, once its types are int64."""
    edit.before(node)
    value = required(node, 0)
    match node.op_type:
        case "Cast" | "CastLike":
            results = [_converted(edit, value, node.outputs[0].dtype or Type.INT64)]
        case "Div" | "Mod":
            quotient, remainder = _divided(edit, value, required(node, 1))
            results = [quotient if node.op_type == "Div" else remainder]
        case "Abs":
            results = [value]
        case "Sign":
            is_zero = edit.op("Equal", value, edit.const(0, Type.INT64))
            results = [edit.cast(edit.op("Not", is_zero), Type.INT64)]
        case op if op in _ORDERING:
            count = _ORDERING[op] or len(node.inputs)
            inputs = [one and _flipped(edit, one) for one in node.inputs[:count]]
            inputs += node.inputs[count:]
            results = list(edit.many(op, inputs, len(node.outputs), **node.attributes))
            if not op.startswith(("Less", "Greater", "Arg")):
                results[0] = _flipped(edit, results[0])
        case op:
            raise Unsupported(f"{op} has no int64 form for uint64 values from 2**63 up")
    edit.replace(node, results)


def _flipped(edit: Editor, value: ir.Value) -> ir.Value:
    """Flips the top bit, which turns the unsigned order into the signed one, and back."""
    return edit.op("Add", value, edit.const(-(2**63), Type.INT64))


def _converted(edit: Editor, value: ir.Value, dtype: Type) -> ir.Value:
    """Casts to or from floats."""
    number = edit.cast(value, Type.FLOAT)
    zero, wrap = edit.const(0, Type.FLOAT), edit.const(2.0**64, Type.FLOAT)
    if dtype == Type.INT64:
        fits = edit.op("Less", number, edit.const(2.0**63, Type.FLOAT))
        return edit.cast(edit.op("Sub", number, edit.op("Where", fits, zero, wrap)), dtype)
    is_large = edit.op("Less", number, zero)
    return edit.cast(edit.op("Add", number, edit.op("Where", is_large, wrap, zero)), dtype)


def _divided(edit: Editor, value: ir.Value, divisor: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Divides half the value, which is never negative. Twice that quotient is at most 1 short."""
    zero, two = edit.const(0, Type.INT64), edit.const(2, Type.INT64)
    # With its top bit cleared, the value halves as a positive number. That bit halves to 2**62.
    is_large = edit.op("Less", value, zero)
    low = edit.op("Where", is_large, _flipped(edit, value), value)
    top = edit.op("Where", is_large, edit.const(2**62, Type.INT64), zero)
    half = edit.op("Add", edit.op("Div", low, two), top)
    doubled = edit.op("Mul", edit.op("Div", half, divisor), two)
    guess = edit.op("Where", edit.op("Less", divisor, zero), zero, doubled)
    rest = edit.op("Sub", value, edit.op("Mul", guess, divisor))
    is_short = edit.op("Not", edit.op("Less", _flipped(edit, rest), _flipped(edit, divisor)))
    step = edit.cast(is_short, Type.INT64)
    return edit.op("Add", guess, step), edit.op("Sub", rest, edit.op("Mul", step, divisor))
