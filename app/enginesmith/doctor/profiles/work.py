"""Estimates the work of a run from the graph, so that no clock decides what a search tries."""

import math
from collections.abc import Mapping

from enginesmith.core.tensors import FREE, Shape
from enginesmith.doctor.diagnosis.input_uses import decides_amount_of_work
from enginesmith.doctor.graph.operators import READS_SHAPE, named
from enginesmith.doctor.graph.outline import Node, Outline
from enginesmith.doctor.profiles.space import Sizes, Space

# Work is counted in multiply-adds. One core takes about ten seconds for this many.
TRIAL_WORK = 2**38
_NODE_WORK = 2**15
_ELEMENT_WORK = 16

_CONVOLUTIONS = named("Conv ConvInteger QLinearConv FusedConv ConvTranspose")
_PRODUCTS = named(
    """MatMul MatMulInteger QLinearMatMul FusedMatMul DynamicQuantizeMatMul MatMulIntegerToFloat
    MatMulNBits Gemm QGemm Einsum LSTM GRU RNN DynamicQuantizeLSTM Attention MultiHeadAttention
    GroupQueryAttention"""
)
# What is assumed of a tensor whose shape ONNX cannot infer.
_CHANNELS = 64
_ATTENTION_WIDTH, _ATTENTION_WINDOW = 256, 4096
# A length that the model predicts, as a speech model does its frames from its tokens.
_STRETCH = 8

# A run that takes longer than this allows has run away. Any CPU is faster.
_RUNAWAY_SECONDS = 3.0
_WORK_PER_SECOND = 4e9


class WorkEstimator:
    def __init__(self, outline: Outline, space: Space) -> None:
        self._outline, self._space = outline, space
        self._estimates: dict[Sizes, int] = {}
        # Then the graph does not show all the work, and a run may take any time.
        self.depends_on_values = any(
            decides_amount_of_work(outline, spec.name) for spec in space.specs
        )

    def work(self, sizes: Sizes) -> int:
        if sizes not in self._estimates:
            self._estimates[sizes] = self._estimate(sizes)
        return self._estimates[sizes]

    def runaway_seconds(self, sizes: Sizes) -> float | None:
        """Returns the CPU time after which a run counts as endless, if the graph allows for one."""
        if not self.depends_on_values:
            return None
        return _RUNAWAY_SECONDS + self.work(sizes) / _WORK_PER_SECOND

    def shows_all_work(self, sizes: Sizes) -> bool:
        """Tells whether the estimate rests on no guess, as every value has a known shape."""
        nodes = self._outline.nodes
        if self.depends_on_values or any(node.parent for node in nodes):
            return False
        shapes = self._outline.shapes_at(self._extents(sizes))
        made = (name for node in nodes for name in node.proto.output if name)
        return all(FREE not in shapes.get(name, (FREE,)) for name in made)

    def _extents(self, sizes: Sizes) -> dict[str, Shape]:
        space = self._space
        return {n: shape for n, shape in space.extents(sizes).items() if n not in space.valued}

    def _estimate(self, sizes: Sizes) -> int:
        space, extents = self._space, self._extents(sizes)
        positions = dict.fromkeys(extents, 1)
        for axis in space.axes:
            if axis.role not in ("required", "channel", "value"):
                positions[axis.input] *= extents[axis.input][axis.index]
        walk = _Walk(self._outline.shapes_at(extents), positions)
        return sum(_NODE_WORK + walk.step(node) for node in self._outline.nodes)


class _Walk:
    """Follows how many positions, such as tokens or pixels, each value has.

    That number stands in where a shape is unknown, since a layer applies its weights once to each.
    """

    def __init__(self, shapes: Mapping[str, Shape], inputs: Mapping[str, int]) -> None:
        self._shapes = {name: shape for name, shape in shapes.items() if FREE not in shape}
        self._positions: dict[str, float] = dict(inputs)
        # What came through a layer. It outranks a mask or a length, which may be far longer.
        self._activations: set[str] = set()

    def step(self, node: Node) -> int:
        """Returns the work of the next node."""
        fed = [name for name in node.proto.input if name in self._positions]
        if not fed or not node.proto.output or node.op in READS_SHAPE:
            return 0
        activations = [name for name in fed if name in self._activations]
        positions = max(self._positions[name] for name in activations or fed)
        shape = self._shapes.get(node.proto.output[0])
        strides = node.attribute("strides")
        stride = max(math.prod(strides), 1) if isinstance(strides, list) else 1
        positions = positions * stride if node.op == "ConvTranspose" else positions / stride
        is_layer = node.op in _CONVOLUTIONS | _PRODUCTS
        if is_layer and shape and len(shape) > 1 and (weights := self._weights(node)):
            positions = math.prod(shape) / max(shape[1 if node.op in _CONVOLUTIONS else -1], 1)
        elif node.op == "Range" and activations:
            positions *= _STRETCH
        work = _ELEMENT_WORK * (positions * _CHANNELS if shape is None else math.prod(shape))
        if is_layer and (weights := self._weights(node)):
            work += weights * positions / (stride if node.op == "ConvTranspose" else 1)
        elif is_layer:
            work += self._attention(node, shape, positions)
        elif node.proto.domain == "ai.onnx.ml":  # Its weights are attributes, of about four bytes.
            work += positions * node.proto.ByteSize() / 4
        self._positions |= dict.fromkeys(node.proto.output, positions)
        if activations or is_layer or (node.op == "Gather" and node.input(0) not in fed):
            self._activations.update(node.proto.output)
        return int(work)

    def _weights(self, node: Node) -> int:
        stored = (self._shapes.get(n, ()) for n in node.proto.input if n not in self._positions)
        return sum(math.prod(shape) for shape in stored if len(shape) > 1)

    def _attention(self, node: Node, shape: Shape | None, positions: float) -> float:
        """Returns the work of a product of two activations."""
        left = self._shapes.get(node.input(0))
        if shape and left and "MatMul" in node.op:
            return math.prod(shape) * left[-1]
        return positions * min(positions, _ATTENTION_WINDOW) * _ATTENTION_WIDTH
