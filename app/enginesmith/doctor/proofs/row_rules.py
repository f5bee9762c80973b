"""Works out the marks of each operator's results from the marks of its inputs."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from enginesmith.core.tensors import Array
from enginesmith.doctor.graph.editing import attribute
from enginesmith.doctor.graph.evaluation import Data, run_node, sources
from enginesmith.doctor.graph.operators import ELEMENTWISE, RESHAPES, named
from enginesmith.doctor.proofs.row_marks import (
    UNMARKED,
    Mark,
    Marks,
    Site,
    Unknown,
    along,
    either,
    laid,
    union,
    with_bits,
)


def _by_index(marks: Array, axis: int) -> Array:
    """Gives one mark for each index of `axis`."""
    return along(marks, set(range(marks.ndim)) - {axis}).ravel()


def _elementwise(site: Site) -> Marks:
    return either(marks for marks in site.marks if marks.any())


def _first_input(site: Site) -> Marks:
    site.only(0)
    return site.marks[0]


def _mixing(axes_of: Callable[[Site], Iterable[int]], *data: int) -> Callable[[Site], Marks]:
    """Makes the rule of an operator that keeps the rank, and combines along only some axes."""

    def rule(site: Site) -> Marks:
        site.only(0, *data)
        marked = [marks for marks in site.marks if marks.any()]
        if any(marks.ndim != site.marks[0].ndim for marks in marked):
            raise Unknown
        return either(along(marks, axes_of(site)) for marks in marked)

    return rule


def _gather_elements(site: Site) -> Marks:
    """Gives each element the marks of its own index, and of all that this index could pick."""
    return along(site.marks[0], _axis(0)(site)) | site.marks[1]


def _axis(default: int) -> Callable[[Site], list[int]]:
    return lambda site: [attribute(site.node, "axis", default)]


def _trailing(site: Site, default: int = -1) -> range:
    rank = site.marks[0].ndim
    return range(attribute(site.node, "axis", default) % rank, rank)


def _softmax_axes(site: Site) -> Iterable[int]:
    return _trailing(site, 1) if site.model.opset_imports[""] < 13 else _axis(-1)(site)


def _padded_axes(site: Site) -> list[int]:
    pads = site.given(1) if site.given(1) is not None else attribute(site.node, "pads")
    axes = site.given(3) if site.given(3) is not None else range(site.marks[0].ndim)
    return [axis for axis, *ends in zip(axes, *np.reshape(pads, (2, -1)), strict=True) if any(ends)]


def _resized_axes(site: Site) -> list[int]:
    if attribute(site.node, "coordinate_transformation_mode") == "tf_crop_and_resize":
        raise Unknown
    sizes = zip(site.inputs[0].shape, site.outputs[0].shape, strict=True)
    return [axis for axis, (before, after) in enumerate(sizes) if before != after]


def _dft_axes(site: Site) -> list[int]:
    default = 1 if site.model.opset_imports[""] < 20 else -2
    return [-1, *(_axis(default)(site) if site.given(2) is None else site.given(2).flat)]


def _reduce(site: Site) -> Marks:
    marks, node = _first_input(site), site.node
    axes = site.given(1) if site.given(1) is not None else attribute(node, "axes", ())
    axes = list(_axis(0)(site) if node.op_type.startswith("Arg") else np.ravel(axes))
    if not axes and not attribute(node, "noop_with_empty_axes", 0):
        axes = list(range(marks.ndim))
    marks = along(marks, axes)
    return marks if attribute(node, "keepdims", 1) else marks.squeeze(tuple(axes))


def _product(left: int, right: int) -> Callable[[Site], Marks]:
    def rule(site: Site) -> Marks:
        node, a, b = site.node, site.marks[left], site.marks[right]
        if attribute(node, "transBatchA", 0) or attribute(node, "transBatchB", 0):
            raise Unknown
        a = a.swapaxes(-1, -2) if attribute(node, "transA", 0) else a
        b = b.swapaxes(-1, -2) if attribute(node, "transB", 0) else b
        rows, columns = along(a, [-1]), along(b, [-min(b.ndim, 2)])
        if b.ndim == 1:
            rows, columns = rows[..., 0], columns[0]
        elif a.ndim == 1:
            rows, columns = rows[0], columns[..., 0, :]
        others = (m for i, m in enumerate(site.marks) if i not in (left, right) and m.any())
        return either([rows, columns, *others])

    return rule


def _einsum(site: Site) -> Marks:
    equation, result = attribute(site.node, "equation"), UNMARKED
    for index, marks in enumerate(site.marks):
        operands = [np.ones([1] * other.ndim, bool) for other in site.marks]
        for bit in (1 << place for place in range(union(marks).bit_length())):
            operands[index] = (marks & bit) > 0
            result = result | np.einsum(equation, *operands) * Mark(bit)
    return result


def _per_sample(*data: int) -> Callable[[Site], Marks]:
    """Makes the rule of an operator that treats each index of these inputs' axis 0 apart."""

    def rule(site: Site) -> Marks:
        site.only(*data)
        rows = either(_by_index(marks, 0) for marks in site.marks if marks.any())
        if attribute(site.node, "training_mode", 0):
            raise Unknown
        return tuple(
            laid(rows, 0, out.ndim) if np.shape(out)[:1] == rows.shape else along(rows, [0])[0]
            for out in site.outputs
        )

    return rule


def _recurrent(site: Site) -> Marks:
    site.only(0, 4, 5, 6)
    axis = 1 - attribute(site.node, "layout", 0)
    rows = either(_by_index(m, axis * (m.ndim > 1)) for m in site.marks if m.any())
    return laid(rows, 2 * axis, 4), laid(rows, axis, 3), laid(rows, axis, 3)


def _reverse_sequence(site: Site) -> Marks:
    node, marks = site.node, site.marks[0]
    lengths = laid(site.marks[1], attribute(node, "batch_axis", 1), marks.ndim)
    return along(marks, [attribute(node, "time_axis", 0)]) | lengths


def _one_hot(site: Site) -> Marks:
    return np.expand_dims(_first_input(site), attribute(site.node, "axis", -1))


def _string_normalizer(site: Site) -> Marks:
    if attribute(site.node, "stopwords"):  # It drops the elements that are one of them.
        raise Unknown
    return _first_input(site)


def _tokenizer(site: Site) -> Marks:
    """Allows a tokenizer only if its words are just counted, as it pads each row to the longest."""
    pad, pending = attribute(site.node, "pad_value"), [site.node.outputs[0]]
    if attribute(site.node, "mark") or site.inputs[0].size != len(site.inputs[0]):
        raise Unknown
    while pending:
        if (value := pending.pop()).is_graph_output():
            raise Unknown
        for user in value.consumers():
            if user.op_type in ("Identity", "Flatten") and attribute(user, "axis", 1) == 1:
                pending += user.outputs
            elif user.op_type != "TfIdfVectorizer" or pad in attribute(user, "pool_strings", ()):
                raise Unknown
    return site.marks[0][..., None]


def _reshape(site: Site) -> Marks:
    return np.broadcast_to(_first_input(site), site.inputs[0].shape).reshape(site.outputs[0].shape)


def _transpose(site: Site) -> Marks:
    return site.marks[0].transpose(attribute(site.node, "perm"))


def _moving(*data: int) -> Callable[[Site], Marks]:
    """Makes a rule that runs the operator on the marks of these inputs, or of all."""

    def spread(marks: Marks, value: Data) -> Data:
        if isinstance(value, list):
            return list(map(spread, marks, value))
        return np.array(np.broadcast_to(marks, value.shape), np.float32, order="C")

    def rule(site: Site) -> Marks:
        indices = data or range(len(site.inputs))
        site.only(*indices)
        given = dict(zip(site.node.inputs, site.inputs, strict=True))
        given |= {site.node.inputs[i]: spread(site.marks[i], site.inputs[i]) for i in indices}
        moved = run_node(site.model, site.node, [given[value] for value in sources(site.node)])
        return tuple(with_bits(moved.get(value, UNMARKED), 0) for value in site.node.outputs)

    return rule


def _gather(site: Site) -> Marks:
    (data, indices), axis = site.marks, attribute(site.node, "axis", 0) % site.marks[0].ndim
    picked = along(data, [axis]).take(np.zeros([1] * indices.ndim, int), axis)
    if data.shape[axis] > 1 and (span := site.span(1)):
        # x[arange(batch), i] is exported as a Gather from x with those two axes merged.
        lines = np.moveaxis(data, axis, 0).reshape(data.shape[axis], -1)
        runs = np.cumsum([False, *(lines[1:] != lines[:-1]).any(1)])
        low, high = (runs.take(end, mode="wrap") for end in span)
        if np.array_equal(low, high) and (span[1] - span[0] < len(runs) // 2).all():
            picked = data.take(span[0], axis, mode="wrap")
    return picked | indices.reshape(indices.shape + (1,) * (data.ndim - axis - 1))


def _places(site: Site, skipped: int) -> tuple[list[int], tuple[Array, ...], Array]:
    """Reads N-d indices. Returns the axes on which they are marked, the index with 0 on those axes,
    and the marks of each place that it names."""
    indices, rank = site.inputs[1], site.inputs[0].ndim
    marks = np.broadcast_to(site.marks[1], indices.shape)
    depth = indices.shape[-1]
    open_axes = [skipped + part for part in range(depth) if marks[..., part].any()]
    index = [*np.indices(indices.shape[:-1], sparse=True)[:skipped], *np.moveaxis(indices, -1, 0)]
    index = [part * (axis not in open_axes) for axis, part in enumerate(index)]
    own = along(marks, [-1])[..., 0]
    return open_axes, tuple(index), own.reshape(own.shape + (1,) * (rank - depth - skipped))


def _gather_nd(site: Site) -> Marks:
    open_axes, index, own = _places(site, attribute(site.node, "batch_dims", 0))
    return np.broadcast_to(along(site.marks[0], open_axes), site.inputs[0].shape)[index] | own


def _scatter_nd(site: Site) -> Marks:
    open_axes, index, own = _places(site, 0)
    written = np.zeros(site.inputs[0].shape, Mark)
    np.bitwise_or.at(written, index, np.broadcast_to(site.marks[2] | own, site.inputs[2].shape))
    return site.marks[0] | along(written, open_axes)


def _table(*entries: tuple[str, Callable[[Site], Marks]]) -> dict[str, Callable[[Site], Marks]]:
    return {op: rule for ops, rule in entries for op in named(ops)}


_ALL = range(16)
_RULES = dict.fromkeys(RESHAPES, _reshape) | dict.fromkeys(ELEMENTWISE, _elementwise)
_RULES |= _table(
    (
        """Acosh Asinh Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Celu Dropout PRelu
        Shrink Swish ThresholdedRelu BiasGelu FastGelu QuickGelu QLinearAdd QLinearMul
        QLinearSigmoid QLinearLeakyRelu StringConcat RegexFullMatch""",
        _elementwise,
    ),
    ("Identity Expand Trilu QuantizeLinear DequantizeLinear LabelEncoder", _first_input),
    ("CastLike", lambda site: site.marks[0]),
    ("Softmax LogSoftmax Hardmax", _mixing(_softmax_axes)),
    ("TopK LpNormalization QLinearSoftmax", _mixing(_axis(-1))),
    ("CumSum CumProd", _mixing(lambda site: site.inputs[1].flat)),
    ("GatherElements", _gather_elements),
    ("ScatterElements Scatter", _mixing(_axis(0), 1, 2)),
    (
        """LayerNormalization RMSNormalization SimplifiedLayerNormalization MatMulNBits
        SkipLayerNormalization SkipSimplifiedLayerNormalization""",
        _mixing(_trailing, 1),
    ),
    ("MeanVarianceNormalization", _mixing(lambda s: attribute(s.node, "axes", (0, 2, 3)))),
    ("Pad", _mixing(_padded_axes)),
    ("Resize Upsample CenterCropPad", _mixing(_resized_axes)),
    ("DFT", _mixing(_dft_axes)),
    ("Det", lambda site: along(site.marks[0], [-2, -1])[..., 0, 0]),
    (
        """ArgMax ArgMin ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean
        ReduceMin ReduceProd ReduceSum ReduceSumSquare""",
        _reduce,
    ),
    ("MatMul MatMulInteger MatMulIntegerToFloat FusedMatMul Gemm FusedGemm", _product(0, 1)),
    ("QLinearMatMul QGemm", _product(0, 3)),
    ("Einsum", _einsum),
    (
        """AffineGrid AveragePool BatchNormalization Col2Im Conv ConvInteger ConvTranspose
        DepthToSpace GlobalAveragePool GlobalLpPool GlobalMaxPool GroupNorm GroupNormalization
        InstanceNormalization LpPool LRN MaxPool QLinearAveragePool QLinearConv
        QLinearGlobalAveragePool ReorderInput ReorderOutput SpaceToDepth STFT TfIdfVectorizer
        ArrayFeatureExtractor Binarizer CategoryMapper Imputer LinearClassifier LinearRegressor
        Normalizer OneHotEncoder Scaler SVMClassifier SVMRegressor TreeEnsemble
        TreeEnsembleClassifier TreeEnsembleRegressor""",
        _per_sample(0),
    ),
    (
        """Attention DeformConv EmbedLayerNormalization FeatureVectorizer FusedConv GridSample
        GroupQueryAttention MultiHeadAttention RotaryEmbedding""",
        _per_sample(*_ALL),
    ),
    ("LSTM GRU RNN", _recurrent),
    ("ReverseSequence", _reverse_sequence),
    ("OneHot", _one_hot),
    ("StringNormalizer", _string_normalizer),
    ("Tokenizer", _tokenizer),
    ("Transpose", _transpose),
    ("Slice Split Tile SplitToSequence SequenceAt SequenceErase ConcatFromSequence", _moving(0)),
    ("SequenceInsert", _moving(0, 1)),
    ("Concat SequenceConstruct", _moving()),
    ("Gather", _gather),
    ("GatherND", _gather_nd),
    ("ScatterND", _scatter_nd),
)


def result_marks(site: Site) -> Sequence[Marks]:
    """Returns the marks of each output. Raises Unknown."""
    op = site.node.op_type
    # A classifier looks its labels up with this: the rows are in the indices.
    if op == "ArrayFeatureExtractor" and not site.marks[0].any():
        return [np.broadcast_to(site.marks[1], site.inputs[1].shape).reshape(1, -1)]
    if op not in _RULES:
        raise Unknown
    marks = _RULES[op](site)
    return marks if isinstance(marks, tuple) else [marks] * len(site.outputs)
