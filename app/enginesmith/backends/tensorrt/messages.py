"""TensorRT's one logger. A failed call returns None or False, and its reason arrives here."""

import logging
import re
import threading
from collections import Counter, deque
from collections.abc import Callable

from enginesmith.backends.cuda.shortage import SHORTAGES
from enginesmith.backends.tensorrt.edition import trt

_SEVERITY = trt.ILogger.Severity
_KEPT = 200
# The parser complains of each node apart, and a model may have thousands.
_PARSER, _MOST_ALIKE = ("ModelImporter.cpp", "ImporterContext.hpp"), 5
_PARTICULARS = re.compile(r'\d+|".*"|named \S+|\n.*')
# Only the verbose log tells of a kernel that did not fit the workspace.
_OVER_WORKSPACE = " skipped. Scratch requested: "


class _Untaken(threading.local):
    """Keeps TensorRT's errors by thread, so that one model's error never reaches the client of
    another."""

    def __init__(self) -> None:
        self.errors: deque[str] = deque(maxlen=_KEPT)


class Messages(trt.ILogger):  # type: ignore[misc]
    def __init__(self) -> None:
        trt.ILogger.__init__(self)
        self.errors: deque[str] = deque(maxlen=_KEPT)
        self.warnings: deque[str] = deque(maxlen=_KEPT)
        self._listener: Callable[[str], None] | None = None
        self._alike: Counter[str] = Counter()
        self.has_gpu = True
        # Whether the GPU's free memory sets the limit of the workspace, and not the user.
        self.workspace_is_what_is_free = False
        self._untaken = _Untaken()

    def pass_to(self, listener: Callable[[str], None]) -> None:
        self._listener, self._alike = listener, Counter()

    def log(self, severity: int, text: str) -> None:
        if self.workspace_is_what_is_free and _OVER_WORKSPACE in text:
            SHORTAGES.report(text)
        if severity == _SEVERITY.VERBOSE or self.is_noise(text):
            return
        level = "info"
        if severity in (_SEVERITY.INTERNAL_ERROR, _SEVERITY.ERROR):
            level = "error"
            self.errors.append(text)
            self._untaken.errors.append(text)
        elif severity == _SEVERITY.WARNING:
            level = "warning"
            self.warnings.append(text)
        if self._listener:
            if not self._repeats(text):
                self._listener(f"TensorRT {level}: {text}")
        elif level == "error":
            logging.getLogger(__name__).error("TensorRT: %s", text)
        if level != "info":
            SHORTAGES.report(text)

    def _repeats(self, text: str) -> bool:
        """Counts a line of the parser's, and tells whether enough of its form have been logged."""
        if not text.startswith(_PARSER):
            return False
        self._alike[form := _PARTICULARS.sub("", text)] += 1
        return self._alike[form] > _MOST_ALIKE

    def is_noise(self, line: str) -> bool:
        """Tells whether a line says nothing of the model.

        With no GPU, TensorRT adds a complaint about the driver to unrelated errors.
        """
        return not self.has_gpu and "catchCudaError" in line and "\n" not in line.strip()

    def clear(self) -> None:
        self.errors.clear()
        self._untaken.errors.clear()
        self.warnings.clear()

    def has_errors_to_take(self) -> bool:
        return bool(self._untaken.errors)

    def take_errors(self) -> str:
        text = " ".join(self._untaken.errors) or "TensorRT gave no reason"
        self._untaken.errors.clear()
        return text


MESSAGES = Messages()
