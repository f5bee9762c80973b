"""Lower precision, written into the graph, where strongly typed TensorRT reads it."""

from enginesmith.doctor.precision.fp16 import to_fp16
from enginesmith.doctor.precision.int8 import to_int8
from enginesmith.doctor.precision.result import Lowered, PrecisionError

__all__ = ["Lowered", "PrecisionError", "to_fp16", "to_int8"]
