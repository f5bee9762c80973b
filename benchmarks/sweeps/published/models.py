"""The models of the sweep."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Model:
    title: str
    # A rough rank of its time to build and judge. The highest start first.
    effort: int
    # What its outputs are, as judge.py names it, and the outputs that are something else.
    kind: str
    other_kinds: dict[str, str] = field(default_factory=dict)
    weights: str = "real"


_LABEL = {"output_label": "labels"}
MODELS = {
    "minilm": Model("all-MiniLM-L6-v2", 4, "vectors"),
    "minilm-quantized": Model("all-MiniLM-L6-v2, quantized", 4, "quantized vectors"),
    "ocr-detection": Model("PaddleOCR detection", 8, "map"),
    "ocr-recognition": Model("PaddleOCR recognition", 7, "probabilities"),
    "ocr-direction": Model("PaddleOCR direction", 5, "probabilities"),
    "silero-vad": Model("Silero VAD", 2, "probabilities", {"stateN": "vectors"}),
    "piper": Model("Piper", 8, "random sound"),
    "efficientnet": Model("EfficientNet-B0", 9, "logits", weights="seeded"),
    "ssdlite": Model("SSDlite", 9, "detections", weights="seeded"),
    "gpt2-cache": Model("DistilGPT2 with a cache", 9, "vectors", {"logits": "logits"}),
    "cross-encoder": Model("ms-marco-MiniLM-L6-v2", 4, "scores"),
    "t5-encoder": Model("T5-small's encoder", 5, "vectors"),
    "resnet18": Model("ResNet-18", 5, "logits"),
    "dinov2": Model("DINOv2-small", 7, "vectors"),
    "whisper-encoder": Model("Whisper-tiny's encoder", 6, "vectors"),
    "layout": Model("PaddleOCR layout (PicoDet)", 6, "scores"),
    "magika": Model("Magika", 3, "probabilities"),
    "wake-word-embedding": Model("openWakeWord's speech embedding", 3, "vectors"),
    "sklearn-forest": Model("scikit-learn random forest", 1, "probabilities", _LABEL, "fitted"),
    "sklearn-text": Model("scikit-learn TF-IDF classifier", 1, "probabilities", _LABEL, "fitted"),
}
