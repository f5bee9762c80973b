"""Divides a text into the overlapping windows that a model reads one by one."""

from dataclasses import dataclass

from enginesmith.core.errors import InvalidInput
from enginesmith.tasks.text.tokenizer import Tokenizer

# The tokenizer takes about 130 MB for a text of this length.
MAX_CHARACTERS = 2**18
# In tokens. An entity that one window cuts is whole in the next, unless it is longer than this.
_OVERLAP = 128


@dataclass(frozen=True, slots=True)
class Window:
    ids: list[int]
    # Each token's start and end in the text, in characters.
    spans: list[tuple[int, int]]
    # Whether each token continues the word before it.
    continues: list[bool]


def windows_of(index: int, text: str, tokenizer: Tokenizer, max_length: int) -> list[Window]:
    if len(text) > MAX_CHARACTERS:
        message = f"Text {index} has over {MAX_CHARACTERS} characters. Send it in several parts."
        raise InvalidInput(message, "text_too_long", index=index)
    encoding = tokenizer.encode_with_offsets(text)
    ids, spans, unknown = encoding.ids, encoding.offsets, tokenizer.unknown_token
    is_marked = tokenizer.marks_subwords
    continues = [
        token != unknown and _continues_word(text, token, *span, is_marked)
        for token, span in zip(encoding.tokens, spans, strict=True)
    ]
    room = max_length - tokenizer.special_count(is_pair=False)
    overlap = min(_OVERLAP, room // 4)
    starts = range(0, max(len(ids) - overlap, 1), room - overlap)
    parts = (slice(start, start + room) for start in starts)
    return [Window(ids[part], spans[part], continues[part]) for part in parts]


def _continues_word(text: str, token: str, start: int, end: int, is_marked: bool) -> bool:
    """Judges as transformers does: by a prefix such as ##, or else by the lack of a space."""
    if is_marked:
        return len(token) != end - start
    return start > 0 and " " not in text[start - 1 : start + 1]
