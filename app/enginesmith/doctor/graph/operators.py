"""Groups ONNX's operators by the traits that analyses and rewrites ask about."""


def named(names: str) -> frozenset[str]:
    return frozenset(names.split())


CASTS = named("Cast CastLike")
ARITHMETIC = named("Add Sub Mul Div")
# They read their input's shape, and none of its elements.
READS_SHAPE = named("Shape Size")

# Each of the next groups holds the one before it.
# The result has the same elements in the same order.
RESHAPES = named("Identity Reshape Flatten Squeeze Unsqueeze")
# The result has the same elements in any order.
REORDERS = RESHAPES | named("Transpose")
# Each element of the result is a copy of an element of an input.
MOVES = REORDERS | named("Expand Tile Concat Slice Split Gather")

# Each element of the result comes from the operands' elements at the same place.
ELEMENTWISE = ARITHMETIC | named(
    """Mod Pow Min Max Sum Mean Where Clip Equal Less LessOrEqual Greater GreaterOrEqual And Or Xor
    Not Abs Neg Sign Floor Ceil Round Sqrt Reciprocal Exp Log Erf Sin Cos Tan Asin Acos Atan Sinh
    Cosh Tanh IsNaN IsInf Relu LeakyRelu Elu Selu Gelu Mish Sigmoid HardSigmoid HardSwish Softplus
    Softsign Identity Cast"""
)

# By operator, the inputs whose values set the shape of its result.
SHAPE_INPUTS = {
    "AffineGrid": (1,),
    "CenterCropPad": (1,),
    "Col2Im": (1, 2),
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "OneHot": (1,),
    "Pad": (1,),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Resize": (3,),
    "Slice": (1, 2, 4),
    "Split": (1,),
    "Tile": (1,),
    "TopK": (1,),
}
