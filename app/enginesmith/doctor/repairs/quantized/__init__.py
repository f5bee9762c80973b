"""Quantized forms that TensorRT rejects. It wants Q/DQ pairs in int8, with a zero point of 0."""
