"""What the graph does with an input, and so what the input may hold."""

from collections.abc import Collection, Iterator

from onnx import TensorProto

from enginesmith.doctor.graph.operators import ARITHMETIC, MOVES, REORDERS, SHAPE_INPUTS, named
from enginesmith.doctor.graph.outline import Node, Outline

_REARRANGING = REORDERS | named("Expand Tile Concat Cast")
_SHAPE_ARITHMETIC = MOVES | ARITHMETIC
_SHAPE_ARITHMETIC |= named("Cast Where Min Max Mod Neg Abs Floor Ceil Clip ReduceProd")
_SUMMING_UP = named("ReduceMax ReduceMin ReduceSum ReduceMean CumSum Round")
_KEEPING_AXES = ARITHMETIC | named("Identity Cast Relu Clip Sigmoid Tanh Dropout")
_KEEPING_AXES |= named("QuantizeLinear DequantizeLinear")
# By operator, the inputs that name axes, or scale them. So does the second input of each Reduce.
_AXIS_INPUTS = {
    "CumSum": (1,),
    "DFT": (1, 2),
    "Pad": (3,),
    "Resize": (1, 2),
    "Slice": (3,),
    "Squeeze": (1,),
    "Unsqueeze": (1,),
    "Upsample": (1,),
}
_WORK_INPUTS = SHAPE_INPUTS | {"Loop": (0, 1), "Resize": (2, 3), "Upsample": (1,)}
_CONVOLUTIONS = ("Conv", "FusedConv", "ConvInteger")


def index_bounds(outline: Outline, name: str) -> tuple[int, int] | None:
    """Finds the valid values of an input whose every element picks a row of a table."""
    lows, highs = [], []
    for node, value in _uses(outline, name, _REARRANGING):
        if node.op in ("Gather", "GatherElements") and node.input(1) == value:
            if rows := _size(outline, node.input(0), node.integer("axis", 0)):
                lows.append(-rows)  # ONNX counts these from the end.
                highs.append(rows - 1)
        elif node.op == "EmbedLayerNormalization":
            for ids, table in ((0, 2), (1, 4), (8, 3)):
                if node.input(ids) == value and (rows := _size(outline, node.input(table), 0)):
                    lows.append(0)
                    highs.append(rows - 1)
    return (max(lows), min(highs)) if highs else None


def sets_shapes(outline: Outline, name: str, through: Collection[str] = _SHAPE_ARITHMETIC) -> bool:
    return any(
        node.input(slot) == value
        for node, value in _uses(outline, name, through)
        for slot in SHAPE_INPUTS.get(node.op, ())
    )


def sets_shapes_by_any_arithmetic(outline: Outline, name: str) -> bool:
    """Tells whether an input sets shapes, also through sums such as `lengths.max()`."""
    return sets_shapes(outline, name, _SHAPE_ARITHMETIC | _SUMMING_UP)


def longest_sets_shapes(outline: Outline, name: str) -> bool:
    """Tells whether a size comes from an input's largest value, as in `arange(lengths.max())`."""
    return any(
        node.op == "ReduceMax" and sets_shapes(outline, node.proto.output[0])
        for node, _ in _uses(outline, name, _SHAPE_ARITHMETIC)
        if node.proto.output
    )


def decides_amount_of_work(outline: Outline, name: str) -> bool:
    """Tells whether an input's values reach a size, a scale or a loop's end, by any way."""
    reached = outline.downstream([name])
    return any(
        node.input(slot) in reached
        for node in outline.nodes
        for slot in _WORK_INPUTS.get(node.op, ())
    )


def sets_structure(outline: Outline, name: str) -> bool:
    """Tells whether an input's values set shapes, or choose the axes that a node works on."""
    return sets_shapes(outline, name) or any(
        node.input(slot) == value
        for node, value in _uses(outline, name, _SHAPE_ARITHMETIC)
        for slot in ((1,) if node.op.startswith("Reduce") else _AXIS_INPUTS.get(node.op, ()))
    )


def required_sizes(outline: Outline, name: str, rank: int) -> dict[int, int]:
    """Finds the axes of an input whose size a weight dictates, such as a convolution's channels."""
    sizes = {}
    pending, seen = [(name, list(range(rank)))], {name}
    while pending:
        value, axes = pending.pop()
        for node in outline.consumers.get(value, ()):
            if node.parent or node.input(0) != value or not node.proto.output:
                continue
            axis, size = _dictated(outline, node)
            if size and -rank <= axis < rank:
                sizes[axes[axis]] = size
            order = node.attribute("perm", list(range(rank))[::-1])
            if node.proto.output[0] in seen:
                continue
            seen.add(node.proto.output[0])
            if node.op in _KEEPING_AXES:
                pending.append((node.proto.output[0], axes))
            elif (
                node.op == "Transpose" and isinstance(order, list) and sorted(order) == sorted(axes)
            ):
                pending.append((node.proto.output[0], [axes[index] for index in order]))
    return sizes


def cache_axis(outline: Outline, name: str, rank: int) -> int | None:
    """Finds the axis along which an input, lengthened by this step's values, is an output again."""
    graph = outline.model.graph
    inputs, outputs = ({value.name for value in side} for side in (graph.input, graph.output))
    for node in outline.consumers.get(name, ()):
        is_first = node.op == "Concat" and node.input(0) == name and node.input(1) not in inputs
        if is_first and rank > 1 and outputs.intersection(node.proto.output):
            return node.integer("axis", 0) % rank
    return None


def compared_value(outline: Outline, name: str) -> int | None:
    """Finds the number that the graph tests an input for, as in `if rate == 16000`."""
    for node, value in _uses(outline, name, _REARRANGING):
        if (number := _tested_for(outline, node, value)) is not None:
            return number
    return None


def uncounted_value(outline: Outline, name: str) -> int | None:
    """Finds the value that takes no position: the 1 of `cumsum(ids != 1)`, or a mask's 0."""
    for node, value in _uses(outline, name, _REARRANGING):
        if node.op == "CumSum" and node.input(0) == value:
            return 0
        if (number := _tested_for(outline, node, value)) is not None:
            later = _uses(outline, node.proto.output[0], _REARRANGING | {"Not"})
            if any(one.op == "CumSum" for one, _ in later):
                return number
    return None


def _tested_for(outline: Outline, node: Node, value: str) -> int | None:
    if node.op != "Equal" or not node.proto.output:
        return None
    others = (outline.integers(one) for one in node.proto.input if one != value)
    return numbers[0] if len(numbers := next(others, None) or []) == 1 else None


def table_sizes(outline: Outline) -> list[int]:
    """Lists the sizes of the weights that rows are picked from, as one may limit a length."""
    sizes = {}
    for node in outline.nodes:
        if node.op in ("Gather", "Slice") and (table := outline.constants.get(node.input(0))):
            axes = table.dims if node.op == "Slice" else table.dims[node.integer("axis", 0) :][:1]
            sizes[node.input(0)] = max(axes, default=0)
    return list(sizes.values())


def required_rank(outline: Outline, name: str) -> int | None:
    for node, value in _uses(outline, name, _KEEPING_AXES):
        if node.input(0) != value:
            continue
        if node.op in (*_CONVOLUTIONS, "ConvTranspose") and (shape := outline.shape(node.input(1))):
            return len(shape)
        if node.op == "Transpose" and isinstance(order := node.attribute("perm"), list):
            return len(order)
        if rank := {"Gemm": 2, "LSTM": 3, "GRU": 3, "RNN": 3}.get(node.op):
            return rank
    return None


def _uses(outline: Outline, name: str, through: Collection[str]) -> Iterator[tuple[Node, str]]:
    """Yields each node of the main graph that reads `name`, directly or by way of `through`."""
    pending, seen = [name], {name}
    while pending:
        value = pending.pop()
        for node in outline.consumers.get(value, ()):
            if node.parent:
                continue
            yield node, value
            if node.op in through and _carries(node, value):
                pending += set(node.proto.output) - seen
                seen |= set(node.proto.output)


def _carries(node: Node, value: str) -> bool:
    if node.op == "Cast":
        return node.integer("to", 0) != TensorProto.BOOL
    if node.op in MOVES - {"Concat"}:
        return node.input(0) == value
    return True


def _dictated(outline: Outline, node: Node) -> tuple[int, int | None]:
    """Returns an axis of the node's first input, and the size that its weights ask of it."""
    weights = node.input(1)
    match node.op:
        case op if op in _CONVOLUTIONS:
            return 1, (_size(outline, weights, 1) or 0) * node.integer("group", 1)
        case "ConvTranspose" | "BatchNormalization" | "InstanceNormalization":
            return 1, _size(outline, weights, 0)
        case "MatMul":
            return -1, _size(outline, weights, -2)
        case "Gemm":
            return 1 - node.integer("transA", 0), _size(outline, weights, node.integer("transB", 0))
        case "LayerNormalization" | "LSTM" | "GRU" | "RNN":
            return -1, _size(outline, weights, -1)
    return 0, None


def _size(outline: Outline, name: str, axis: int) -> int | None:
    shape = outline.shape(name) or ()
    return shape[axis] if -len(shape) <= axis < len(shape) and shape[axis] > 0 else None
