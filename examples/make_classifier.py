"""Writes classifier.onnx: four measurements in, three class probabilities out."""

from pathlib import Path

import onnx

MODEL = """
<ir_version: 8, opset_import: ["" : 17]>
classifier (float[batch, 4] features) => (float[batch, 3] probabilities)
<
  float[4, 3] weights = {0.4, 0.5, -0.9, 1.4, -0.3, -1.1, -2.2, 0.1, 2.1, -1.0, -0.9, 1.9},
  float[3] bias = {0.3, 1.1, -1.4}
>
{
  [dense] scores = Gemm(features, weights, bias)
  [softmax] probabilities = Softmax(scores)
}
"""

if __name__ == "__main__":
    onnx.save(onnx.parser.parse_model(MODEL), Path(__file__).with_name("classifier.onnx"))
