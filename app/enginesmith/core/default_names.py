"""The name that a model gets from its file or folder, and whether that tells it from others."""

import re
import unicodedata

_MAX_CHARACTERS = 64
# The words that exporters, and habit, give to any model's file or folder.
_GENERAL = re.compile(
    r"(my|new|old|saved|frozen|pytorch|torch|tf|keras|onnx)?(models?|net|network|graph|weights?)?"
    r"|exports?|exported|converted|out|outputs?|inference|infer|deploy|trained|checkpoint|ckpt"
    r"|best|last|latest|final|epoch|step|version|copy|test|te?mp|upload|file|blob|stdin|end"
    r"|encoder|decoder|merged|with|past|text|vision"
    r"|quant|quantized|opt|optimized|sim|simplified|dynamic|static|batch|opset"
    r"|fp|bf|float|half|q?u?int|bnb|avx|vnni|arm|cpu|gpu|[bfmoqvx]"
)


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
