"""A runtime's own words, without the parts that only its developers can use."""

import re

_MAX_LENGTH = 2000
_NOISE = re.compile(
    "|".join(
        (
            r"\s*In \S+ at \S+:\d+",
            r"\[[\w.]{1,80}:\d+: \w+\] ",
            r"\[?[\w./-]{0,200}\.(?:cpp|cc|h)(?:::\w+::\d+\]|:\d+:?)"
            # ONNX Runtime follows a source line with the C++ signature of its function.
            r"(?: (?!CHECK)(?:[\w:<>*&,]+ ){0,6}?[\w:<>*&~,]+(?:\(\))?\([^()]*\)(?: const)?"
            r"(?: \[with [^\]]*\])?)?",
            r"\[ONNXRuntimeError\] : \d+ : \w+ : ",
            r"Load model from the model failed:",
            r"\bI[A-Z]\w+::\w+: ",
            r"Error Code \d+: ",
        )
    )
)


def without_noise(text: str) -> str:
    return " ".join(_NOISE.sub("", text[: 4 * _MAX_LENGTH]).split())[:_MAX_LENGTH]
