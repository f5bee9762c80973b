"""Makes TensorRT-RTX specialize its kernels for each shape, which gets EfficientNet wrong."""

import tensorrt_rtx

STRATEGIES = tensorrt_rtx.DynamicShapesKernelSpecializationStrategy


class Eager:
    NONE = STRATEGIES.EAGER


tensorrt_rtx.DynamicShapesKernelSpecializationStrategy = Eager
