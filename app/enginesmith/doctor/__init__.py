"""Checks, explanations, repairs and proofs for ONNX graphs."""
