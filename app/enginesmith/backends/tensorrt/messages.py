"""TensorRT's one logger. A failed call returns None or False, and its reason arrives here."""

import logging
from collections import deque
from collections.abc import Callable

from enginesmith.backends.tensorrt.edition import trt

_SEVERITY = trt.ILogger.Severity
_KEPT = 200


class Messages(trt.ILogger):  # type: ignore[misc]
    def __init__(self) -> None:
        trt.ILogger.__init__(self)
        self.errors: deque[str] = deque(maxlen=_KEPT)
        self.warnings: deque[str] = deque(maxlen=_KEPT)
        self.listener: Callable[[str], None] | None = None

    def log(self, severity: int, text: str) -> None:
        if severity == _SEVERITY.VERBOSE or is_noise(text):
            return
        level = "info"
        if severity in (_SEVERITY.INTERNAL_ERROR, _SEVERITY.ERROR):
            level = "error"
            self.errors.append(text)
        elif severity == _SEVERITY.WARNING:
            level = "warning"
            self.warnings.append(text)
        if self.listener:
            self.listener(f"TensorRT {level}: {text}")
        elif level == "error":
            logging.getLogger(__name__).error("TensorRT: %s", text)

    def clear(self) -> None:
        self.errors.clear()
        self.warnings.clear()

    def take_errors(self) -> str:
        text = " ".join(self.errors) or "TensorRT gave no reason"
        self.errors.clear()
        return text


def is_noise(line: str) -> bool:
    """With no GPU, TensorRT adds a complaint about the driver to unrelated errors."""
    return "catchCudaError" in line and "\n" not in line.strip() and _lacks_gpu(line)


def _lacks_gpu(line: str) -> bool:
    # RTX 1.4 leaves the reason out.
    reasons = ("driver version is insufficient", "no CUDA-capable device", "(In catchCudaError")
    return any(reason in line for reason in reasons)


MESSAGES = Messages()
