"""Reading, describing and editing ONNX files."""
