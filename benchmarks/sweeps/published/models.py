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
    # For a decoder with a cache: the decoder of the first step, and the token that ends a text.
    follows: str | None = None
    end_token: int | None = None
    # TensorRT-RTX takes minutes to refuse it, so the first upload already allows a fallback.
    is_refused_slowly: bool = False


_LOGITS = {"logits": "logits"}
_LABEL = {"output_label": "labels"}
MODELS = {
    "minilm": Model("all-MiniLM-L6-v2", 4, "vectors"),
    "minilm-quantized": Model("all-MiniLM-L6-v2, quantized", 4, "quantized vectors"),
    "ocr-detection": Model("PaddleOCR detection", 8, "map"),
    "ocr-recognition": Model("PaddleOCR recognition", 9, "probabilities"),
    "ocr-direction": Model("PaddleOCR direction", 5, "probabilities"),
    "silero-vad": Model("Silero VAD", 2, "probabilities", {"stateN": "vectors"}),
    "piper": Model("Piper", 10, "random sound", is_refused_slowly=True),
    "efficientnet": Model("EfficientNet-B0", 9, "logits", weights="seeded"),
    "ssdlite": Model("SSDlite", 9, "detections", weights="seeded", is_refused_slowly=True),
    "gpt2-cache": Model("DistilGPT2 with a cache", 12, "vectors", _LOGITS),
    "cross-encoder": Model("ms-marco-MiniLM-L6-v2", 4, "scores"),
    "t5-encoder": Model("T5-small's encoder", 5, "vectors"),
    "t5-decoder": Model("T5-small's first decoder", 9, "vectors", _LOGITS),
    "t5-cache": Model(
        "T5-small's decoder with a cache", 10, "vectors", _LOGITS, follows="t5-decoder", end_token=1
    ),
    "resnet18": Model("ResNet-18", 5, "logits"),
    "dinov2": Model("DINOv2-small", 8, "vectors"),
    "whisper-encoder": Model("Whisper-tiny's encoder", 8, "vectors"),
    "whisper-decoder": Model("Whisper-tiny's first decoder", 9, "vectors", _LOGITS),
    "whisper-cache": Model(
        "Whisper-tiny's decoder with a cache",
        10,
        "vectors",
        _LOGITS,
        follows="whisper-decoder",
        end_token=50257,
    ),
    "kokoro": Model("Kokoro, quantized", 11, "random sound", is_refused_slowly=True),
    "minilm-q4": Model("all-MiniLM-L6-v2, q4", 4, "vectors"),
    "sam-encoder": Model("SAM's picture encoder", 3, "vectors", weights="seeded"),
    "sam-decoder": Model("SAM's mask decoder", 5, "scores", weights="seeded"),
    "depth": Model("Depth Anything", 7, "scores", weights="seeded"),
    "diffusion": Model("Stable Diffusion's U-Net", 7, "vectors", weights="seeded"),
    "layout": Model("PaddleOCR layout (PicoDet)", 6, "scores"),
    "magika": Model("Magika", 3, "probabilities"),
    "wake-word-embedding": Model("openWakeWord's speech embedding", 3, "vectors"),
    "sklearn-forest": Model("scikit-learn random forest", 1, "probabilities", _LABEL, "fitted"),
    "sklearn-text": Model("scikit-learn TF-IDF classifier", 1, "probabilities", _LABEL, "fitted"),
}
