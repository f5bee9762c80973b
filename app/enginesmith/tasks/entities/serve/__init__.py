"""This half runs in the API process: it makes tensors of a request, and an answer of outputs."""
