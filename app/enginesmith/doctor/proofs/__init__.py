"""Runs of the upload on ONNX Runtime that show a rewrite, batching or padding harmless."""
