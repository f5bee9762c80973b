"""TensorRT 10, 11 and RTX. Their differences are in edition.py."""
