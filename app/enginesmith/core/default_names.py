"""The name that a model gets from its file or folder, and whether that tells it from others."""

import re
import unicodedata

_MAX_CHARACTERS = 64
# The words that exporters, and habit, give to any model's file or folder.
_WORD = (
    r"my|new|old|saved|frozen|pytorch|torch|tf|keras|onnx|ort|trt|tensorrt|models?|net|network"
    r"|graph|weights?|exports?|exported|converted|out|outputs?|inference|infer|deploy|trained"
    r"|checkpoint|ckpt|best|last|latest|final|epoch|step|version|copy|test|te?mp|upload|file|blob"
    r"|stdin|end|untitled|default|encoder|decoder|merged|with|past|text|vision|pipeline"
    r"|quant|quanti[sz]ed|opt|optimi[sz]ed|sim|simplified|slim|fixed|dynamic|static|batch|opset"
    r"|fp|bf|float|half|q?u?int|bnb|avx|vnni|arm|cpu|gpu"
)
# Words may run together, as in bestModel or modelV2. A lone letter goes with a number, as in q4.
_GENERAL = re.compile(f"({_WORD})+v?|[bfmoqvx]")


def default_name(stem: str) -> str:
    """Makes a valid name from a file's stem or a folder's name."""
    return _valid_part(stem)[:_MAX_CHARACTERS] or "model"


def is_vague(stem: str) -> bool:
    """Tells whether unrelated files may well get this default name.

    That is so if it has only general words and numbers, or has lost what set the file apart.
    """
    letters = unicodedata.normalize("NFKD", stem)
    if any(letter.isalnum() and not letter.isascii() for letter in letters):
        return True
    name = _valid_part(stem).lower()
    return len(name) > _MAX_CHARACTERS or all(map(_GENERAL.fullmatch, re.findall("[a-z]+", name)))


def _valid_part(stem: str) -> str:
    letters = unicodedata.normalize("NFKD", stem).encode("ascii", "ignore").decode()
    return re.sub(r"[^\w.-]+", "-", letters).strip("._-")
