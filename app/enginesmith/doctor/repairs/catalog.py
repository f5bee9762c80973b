"""Every repair, in the order in which they are tried: those that give nothing up come first."""

from enginesmith.doctor.repairs import (
    batch,
    bfloat16,
    bits,
    constants,
    depthwise,
    element_types,
    functions,
    fused,
    high_ranks,
    last_axis,
    loops,
    masks,
    missing,
    mixed_floats,
    products,
    recurrent,
    resize,
    scatter,
    sequences,
    squeeze,
    topk,
    trip_counts,
    vectors,
)
from enginesmith.doctor.repairs.quantized import (
    bias,
    blocks,
    centring,
    convolutions,
    emulation,
    operators,
)

REPAIRS = (
    functions.INLINE,
    fused.REPAIR,
    sequences.REPAIR,
    bias.REPAIR,
    centring.REPAIR,
    operators.REPAIR,
    bits.REPAIR,
    element_types.REPAIR,
    mixed_floats.REPAIR,
    masks.REPAIR,
    trip_counts.REPAIR,
    topk.REPAIR,
    scatter.REPAIR,
    resize.REPAIR,
    vectors.REPAIR,
    last_axis.REPAIR,
    high_ranks.REPAIR,
    missing.REPAIR,
    squeeze.REPAIR,
    constants.REPAIR,
    recurrent.PART,
    bfloat16.REPAIR,
    blocks.REPAIR,
    convolutions.REPAIR,
    emulation.REPAIR,
    functions.EXPAND,
    loops.REPAIR,
    batch.UNBAKE,
)
# These run only when an option asks for them.
ON_REQUEST = (batch.FREE,)
# These run before the first compile, where `diagnosis.pitfalls` asks for them.
PREVENTIVE = (recurrent.WIDEN, depthwise.REPAIR)
# These run after verification, where the answers ask for them.
FOR_ANSWERS = (products.REPAIR,)
BY_CODE = {repair.code: repair for repair in (*REPAIRS, *ON_REQUEST, *PREVENTIVE, *FOR_ANSWERS)}
