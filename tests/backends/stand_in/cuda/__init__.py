"""Comes before the real cuda-bindings on PYTHONPATH."""
