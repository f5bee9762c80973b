"""Operators that TensorRT lacks and that have no function body, written with those that it has."""

import onnx_ir as ir

from enginesmith.doctor.repairs.constants import fold
from enginesmith.doctor.repairs.missing import fourier, roi_align, windows
from enginesmith.doctor.repairs.repair import Blamed, Place, Repair, apply_rules, in_fp32

_RULES = {
    "Col2Im": windows.col2im,
    "DFT": in_fp32(fourier.dft),
    "MaxPool": windows.max_pool_with_indices,
    "MaxUnpool": windows.max_unpool,
    "RoiAlign": in_fp32(roi_align.roi_align),
}


def replace(model: ir.Model, blamed: Blamed) -> list[Place]:
    if not _RULES.keys().isdisjoint(blamed):
        fold(model, ())
    return apply_rules(model, _RULES, blamed)


REPAIR = Repair(
    "operators_replaced",
    replace,
    "This TensorRT cannot build {places}. Each is now written with lookups, sums and products, "
    "which may be slower than a kernel of its own.",
    "None is needed. If the step is first or last in the model, the client can do it instead.",
)
