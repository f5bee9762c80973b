"""The operators that ONNX Runtime's optimizers fuse, split into standard ones again."""

import onnx_ir as ir

from enginesmith.doctor.graph.shape_inference import infer, tidy
from enginesmith.doctor.repairs.fused import attention, layers, normalization
from enginesmith.doctor.repairs.repair import Blamed, Place, Repair, apply_rules

_RULES = layers.RULES | normalization.RULES | attention.RULES


def split(model: ir.Model, blamed: Blamed) -> list[Place]:
    """All of them, as they feed each other, and TensorRT fuses the plain ones itself."""
    if _RULES.keys().isdisjoint(blamed):
        return []
    places: list[Place] = []
    while True:
        found = apply_rules(model, _RULES, _RULES, domain="com.microsoft")
        # ONNX Runtime puts this one in the default domain.
        found += apply_rules(model, _RULES, ["SimplifiedLayerNormalization"])
        if not found:
            return places
        places += found
        tidy(model)
        infer(model)  # Some rules need a rank, which a fused node before them had hidden.


REPAIR = Repair(
    "fused_ops_split",
    split,
    "The file was saved after ONNX Runtime optimized it, and holds operators that only it has: "
    "{places}. They were split into standard ONNX.",
    "Upload the export itself, or save it with graph_optimization_level=ORT_ENABLE_BASIC.",
)
