"""Finds the tokens at one end of a long text, without tokenizing the rest.

A *window* is that end of the text. The tokens near its cut edge may differ from those of the whole
text. The others are *settled*: no text beyond the edge could change them.
"""

import functools
import operator
import unicodedata
from collections.abc import Callable, Iterable
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from enginesmith.tasks.text.options import Side

if TYPE_CHECKING:
    from tokenizers import Encoding


# In tokens: more than a pre-tokenizer's pattern looks at, as it does for "'ll".
_PATTERN_REACH = 8


def first_window(max_length: int) -> int:
    """Gives the number of characters that fills a row with nearly any text."""
    return 1024 + 8 * max_length


def widest_window(max_length: int) -> int:
    """Gives the most characters of a text that are read. The library takes 500 bytes for each."""
    return 2**16 + 32 * max_length


class Windows:
    def __init__(self, library: Any, encode: Callable[[str], "Encoding"]) -> None:
        """Finds out where this tokenizer's texts can be cut.

        `encode` gives a text's tokens with their offsets, and no special ones.
        """
        self._library, self._encode = library, encode
        added = [token.content.encode() for token in library.get_added_tokens_decoder().values()]
        # The edge may cut an added token, such as [MASK], into a token for each of its bytes.
        self._margin = max(map(len, added), default=0) + _PATTERN_REACH
        self._sides_with_seams: tuple[Side, ...] = ()
        kind = type(library.model).__name__
        if kind == "BPE" and not library.model.continuing_subword_prefix:
            self._sides_with_seams = ("left", "right")
        elif kind == "Unigram":
            # It sums scores from a word's start, and the rounding of that sum breaks ties.
            self._sides_with_seams = ("right",)

    def settled_ids(self, text: str, size: int, cut: Side) -> list[int]:
        """Gives the settled tokens of the `size` characters that a `cut` would keep."""
        if cut == "right":
            encoding = self._encode(window := text[:size])
            places = range(len(encoding) - self._margin, 0, -1)
            return list(encoding.ids[: self._first_break(window, encoding, places, cut) or 0])
        encoding = self._encode(window := text[-size:])
        ids: list[int] = encoding.ids
        # A pattern may count from the start of a run, as one that takes digits in threes does.
        # Tokens that depend on the start shift when it does.
        ends = [end for _, end in reversed(encoding.offsets)]
        shifted = [end + 1 for _, end in reversed(self._encode(window[1:]).offsets)]
        same = sum(takewhile(bool, map(operator.eq, ends, shifted)))
        places = range(len(ids) - same + self._margin, len(ids))
        return ids[self._first_break(window, encoding, places, cut) or len(ids) :]

    def _first_break(
        self, window: str, encoding: "Encoding", places: Iterable[int], cut: Side
    ) -> int | None:
        """Finds the first of `places` whose token is chosen apart from the token before it."""
        words, offsets, tokens = encoding.word_ids, encoding.offsets, encoding.tokens
        for place in places:
            end = offsets[place - 1][1]
            # A run of spaces or of accents is read as a whole, and may reach past the edge.
            if window[end - 1].isspace() or any(map(unicodedata.combining, window[end : end + 1])):
                continue
            if words[place - 1] != words[place]:
                return place
            if cut in self._sides_with_seams and self._is_seam(tokens[place - 1], tokens[place]):
                return place
        return None

    def _is_seam(self, before: str, after: str) -> bool:
        """Tells whether no token of the vocabulary could span these two tokens of one word.

        Chinese may be one endless word, as is any text to a tokenizer that never splits.
        """
        # Tokens such as <unk> and <0xE2> do not spell their text.
        is_spelled = not (before.startswith("<") or after.startswith("<"))
        return is_spelled and before[-1:] + after[:1] not in self._neighbours

    @functools.cached_property
    def _neighbours(self) -> set[str]:
        """Holds each two characters that stand side by side in some token."""
        vocabulary = self._library.get_vocab(with_added_tokens=False)
        return {token[n : n + 2] for token in vocabulary for n in range(len(token) - 1)}
