"""Hugging Face's tokenizer.json: reading one, and turning texts into rows of tokens."""

import codecs
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from enginesmith.core.errors import InvalidInput, TooLarge
from enginesmith.system.threads import give_way
from enginesmith.tasks.text.options import Side
from enginesmith.tasks.text.windows import Windows, first_window, widest_window

if TYPE_CHECKING:
    from tokenizers import Encoding

MAX_TOKENIZER_BYTES = 128 * 2**20

# One text, or a pair such as a query and a document.
Text = str | tuple[str, str]

# A tokenizer with no token for the unknown fails only on a character that it lacks.
_PROBE = "A naïve cat, 7 猫 🐈 \U00013000."
_FAILS = "The model's tokenizer fails on this text"
HOW_TO_SAVE = (
    'Make one with transformers: python -c "import transformers; '
    "transformers.AutoTokenizer.from_pretrained('MODEL').save_pretrained('FOLDER')\""
)
# Tokenized at a time, so that other work soon gets its turn.
_SLICE_CHARACTERS = 2**15
# These ids stand for a row's first and second text in its layout.
_FIRST, _SECOND = 2**32 - 2, 2**32 - 1


class Tokens(NamedTuple):
    ids: list[int]
    # Which text of a pair each token is from. None stands for zeros.
    types: list[int] | None = None
    # How many of the first tokens the pooling leaves out.
    unpooled: int = 0


@dataclass(slots=True)
class _Part:
    """The tokens of one text of a row, as far as it has been read from the end that is kept."""

    text: str
    ids: list[int]
    # How many tokens its window has settled. `ids` holds no more of them than a row does.
    count: int
    window: int

    @property
    def is_whole(self) -> bool:
        return self.window >= len(self.text)


class Tokenizer:
    """Gives the library's own tokens, at a cost that follows the row's length and not the text's.

    The library would read a whole text before it cuts it, so rows are cut and laid out here.
    """

    def __init__(self, path: Path) -> None:
        import tokenizers

        # Requests are spread over threads already, and its own pool would take every core.
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        if path.stat().st_size > MAX_TOKENIZER_BYTES:
            raise TooLarge(f"The tokenizer is over the limit of {MAX_TOKENIZER_BYTES} bytes.")
        content = path.read_bytes().removeprefix(codecs.BOM_UTF8)
        with _explained("invalid_tokenizer", _what_it_is(content), HOW_TO_SAVE):
            self._library = tokenizers.Tokenizer.from_buffer(content)
        padding = self._library.padding or {}
        self._library.no_padding()
        self._library.no_truncation()
        usual = (self._library.token_to_id(name) for name in ("[PAD]", "<pad>"))
        named = [n for n in (padding.get("pad_id"), *usual) if n is not None]
        self.names_pad_id = bool(named)
        self.pad_id: int = next(iter(named), 0)
        # The length to which the file says to pad each text on the right, or 0.
        self.fixed_length: int = (padding.get("direction") == "right" and padding["length"]) or 0
        with _explained("invalid_tokenizer", "The tokenizer fails on ordinary text", HOW_TO_SAVE):
            single, pair = self._library.encode_batch([_PROBE, (_PROBE, _PROBE)])
        self.example, self.example_pair = _tokens(single), _tokens(pair)
        # A post-processor's special tokens need not be in the vocabulary.
        ids = [*self._library.get_vocab().values(), *self.example_pair.ids]
        self.highest_id: int = max(ids, default=0)
        is_bert = isinstance(self._library.normalizer, tokenizers.normalizers.BertNormalizer)
        self._plain = _PlainTexts(self._library) if is_bert else None
        self._layouts = _layouts(self._library)
        self._windows = Windows(self._library, self.encode_with_offsets)

    def special_count(self, is_pair: bool) -> int:
        return int(self._library.num_special_tokens_to_add(is_pair))

    def with_specials(self, ids: list[int]) -> Tokens:
        """Makes a row of one text's tokens."""
        return _laid_out(self._layouts[0], [ids])

    @property
    def frame(self) -> tuple[list[int], list[int]]:
        """Returns the special tokens that stand before and after a text."""
        ids = [token for token, _ in self._layouts[0]]
        place = ids.index(_FIRST)
        return ids[:place], ids[place + 1 :]

    def prompt_length(self, prompt: str, max_length: int) -> int:
        """Counts a prompt's tokens as sentence-transformers does: all but a closing special one."""
        ((ids, _, _),) = self.encode([prompt], max_length, "right")
        last = self._library.get_added_tokens_decoder().get(ids[-1]) if ids else None
        return len(ids) - bool(self.frame[1] or (last and last.special))

    def would_write(self, ids: list[int]) -> bool:
        """Tells whether these ids are the very ones that it gives for the text that they spell."""
        if self._library.decoder is None:  # Then it cannot spell them.
            return True
        with _explained("tokenizer_failed", _FAILS):
            text = self._library.decode(ids, skip_special_tokens=False)
        # A client may have cut the ids inside a character.
        return "\ufffd" in text[-1:] or ids in self._encode_whole([text, f" {text}"])

    def encode_with_offsets(self, text: str, with_specials: bool = False) -> "Encoding":
        """Tokenizes a whole text, which takes about 500 bytes for each character."""
        # Only the calls for batches let go of the GIL.
        with _explained("tokenizer_failed", _FAILS):
            return self._library.encode_batch([text], add_special_tokens=with_specials)[0]

    @property
    def marks_subwords(self) -> bool:
        """Tells whether a token shows that it continues a word, as WordPiece's ## does."""
        return bool(getattr(self._library.model, "continuing_subword_prefix", None))

    @property
    def unknown_token(self) -> str | None:
        return getattr(self._library.model, "unk_token", None)

    def encode(
        self, texts: Sequence[Text], max_length: int, cut: Side | None, second: int | None = None
    ) -> list[Tokens]:
        """Gives each a row of up to `max_length` tokens. Refuses a longer one if `cut` is None.

        Of a pair's second text, only the first `second` tokens count.
        """
        parts = self._parts(texts, max_length, cut or "right")
        rows = []
        for index, text in enumerate(texts):
            own = [parts[text]] if isinstance(text, str) else [parts[one] for one in text]
            if second and second < max_length:
                own[1] = self._start_of(own[1], second, max_length)
            layout = self._layouts[len(own) - 1]
            room = max(max_length - len(layout) + len(own), 0)
            while part := _undecided(own, room, cut):
                if part.window >= widest_window(max_length):
                    raise _too_much_to_read(index, part, room)
                self._widen(part, max_length, cut or "right")
            kept = [part.ids for part in own]
            if sum(part.count for part in own) > room:
                if cut is None:
                    raise too_long(index, max_length)
                shares = zip(kept, _shares(own, room), strict=True)
                kept = [_cut(ids, share, cut) for ids, share in shares]
            rows.append(_laid_out(layout, kept))
        return rows

    def _parts(self, texts: Sequence[Text], max_length: int, cut: Side) -> dict[str, _Part]:
        """Tokenizes the short texts, and leaves the long ones unread. A query counts once."""
        parts = {
            one: _Part(one, [], 0, 0)
            for text in texts
            for one in ([text] if isinstance(text, str) else text)
        }
        longest = first_window(max_length)
        for short in _slices([text for text in parts if len(text) <= longest]):
            give_way()
            for text, ids in zip(short, self._encode_whole(short), strict=True):
                parts[text] = _Part(text, _cut(ids, max_length, cut), len(ids), len(text))
        return parts

    def _start_of(self, part: _Part, count: int, max_length: int) -> _Part:
        """Returns a part that ends after `count` tokens."""
        part = _Part(part.text, [], 0, 0)
        while part.count < count and part.window < min(len(part.text), widest_window(max_length)):
            self._widen(part, max_length, "right")
        return part if part.count < count else _Part("", part.ids[:count], count, 0)

    def _widen(self, part: _Part, max_length: int, cut: Side) -> None:
        give_way()
        part.window = min(4 * part.window or first_window(max_length), widest_window(max_length))
        if part.is_whole:
            (ids,) = self._encode_whole([part.text])
        else:
            ids = self._windows.settled_ids(part.text, part.window, cut)
        part.ids, part.count = _cut(ids, max_length, cut), len(ids)

    def _encode_whole(self, texts: list[str]) -> list[list[int]]:
        if not (self._plain and (plain := self._plain.normalized(texts))):
            return _ids(self._library, texts)
        found = dict(zip(plain, _ids(self._plain.library, list(plain.values())), strict=True))
        if others := [text for text in texts if text not in found]:
            found.update(zip(others, _ids(self._library, others), strict=True))
        return [found[text] for text in texts]


def _ids(library: Any, texts: list[str]) -> list[list[int]]:
    with _explained("tokenizer_failed", _FAILS):
        return [one.ids for one in library.encode_batch_fast(texts, add_special_tokens=False)]


def too_long(index: int, max_length: int) -> InvalidInput:
    return InvalidInput(
        f"Text {index} has more than {max_length} tokens, the most that this model takes. "
        'Shorten it, or send "truncate": true.',
        "text_too_long",
        index=index,
    )


class _PlainTexts:
    """Skips BERT's normalizer, which takes 40% of the time and only lowers printable ASCII."""

    def __init__(self, whole: Any) -> None:
        self._lowers = whole.normalizer.lowercase
        # It shares the vocabulary, and has no normalizer.
        self.library = type(whole)(whole.model)
        self.library.pre_tokenizer = whole.pre_tokenizer
        # A text that may hold an added token, such as [MASK], is not plain.
        added = [token.content for token in whole.get_added_tokens_decoder().values()]
        added += [whole.normalizer.normalize_str(content) for content in added]
        openers = "".join(content[:1] for content in added).lower()
        plain = {chr(code) for code in range(32, 127) if chr(code).lower() not in openers}
        self._is_plain = plain.issuperset

    def normalized(self, texts: list[str]) -> dict[str, str]:
        """Maps each of the texts that is plain to what the normalizer would make of it."""
        plain = filter(self._is_plain, texts)
        return {text: text.lower() if self._lowers else text for text in plain}


def _tokens(encoding: "Encoding") -> Tokens:
    types = encoding.type_ids
    return Tokens(encoding.ids, types if any(types) else None)


def _layouts(library: Any) -> list[list[tuple[int, int]]]:
    """Lists the ids and types of the row for a text and for a pair, with one id for each text."""
    import tokenizers

    marking = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": _FIRST, "b": _SECOND}))
    if library.post_processor:
        marking.post_processor = library.post_processor
    rows = marking.encode_batch(["a", ("a", "b")])
    return [list(zip(row.ids, row.type_ids, strict=True)) for row in rows]


def _laid_out(layout: list[tuple[int, int]], texts: list[list[int]]) -> Tokens:
    ids: list[int] = []
    types: list[int] = []
    for token, kind in layout:
        tokens = [token] if token < _FIRST else texts[token - _FIRST]
        ids += tokens
        types += [kind] * len(tokens)
    return Tokens(ids, types if any(types) else None)


def _slices(texts: list[str]) -> Iterator[list[str]]:
    start = size = 0
    for end, text in enumerate(texts, 1):
        size += len(text)
        if size >= _SLICE_CHARACTERS or end == len(texts):
            yield texts[start:end]
            start, size = end, 0


def _undecided(parts: list[_Part], room: int, cut: Side | None) -> _Part | None:
    """Finds a part that must be read further before its row is known."""
    for part in parts:
        if part.count <= room and not part.is_whole:
            return part
    # The longer text of a pair gets the odd token, so the shorter one must be counted to its end.
    if cut and len(parts) == 2 and room % 2:
        shorter = min(parts, key=lambda part: part.count)
        return None if shorter.is_whole else shorter
    return None


def _shares(parts: list[_Part], room: int) -> list[int]:
    """Divides the room as the library's `longest_first` does: the longer text gives way."""
    if len(parts) == 1:
        return [room]
    first, second = (part.count for part in parts)
    least = min(first, second, room // 2)
    return [least, room - least] if first <= second else [room - least, least]


def _cut(ids: list[int], count: int, cut: Side) -> list[int]:
    return ids[:count] if cut == "right" else ids[max(len(ids) - count, 0) :]


def _too_much_to_read(index: int, part: _Part, room: int) -> InvalidInput:
    if part.count > room:
        problem = "which text of the pair is longer. Shorten one of the two."
    else:
        problem = "its tokens. Remove any endless word or run of spaces, or shorten the text."
    return InvalidInput(
        f"Text {index} is too long to cut. At most {part.window} characters of a text are read, "
        f"and those do not settle {problem}",
        "text_too_long",
        index=index,
    )


def _what_it_is(content: bytes) -> str:
    start = content[:256].lstrip()
    if not start:
        kind = "is empty"
    elif start.startswith(b"version https://git-lfs"):
        kind = "is a Git LFS pointer, which `git lfs pull` replaces with the file"
    elif not start.startswith(b"{"):
        kind = "is not a JSON object, and may be a vocab.txt or a SentencePiece model"
    elif b'"vocab"' not in content:
        kind = "holds no vocabulary, and may be a tokenizer_config.json or a vocab.json"
    else:
        kind = "cannot be read"
    return f"The tokenizer {kind}"


@contextmanager
def _explained(code: str, problem: str, fix: str = "") -> Iterator[None]:
    try:
        yield
    except (MemoryError, KeyboardInterrupt):
        raise
    except BaseException as error:  # A panic in the library is no Exception.
        cause = str(error).removeprefix("Cannot instantiate Tokenizer from buffer: ")[:300]
        raise InvalidInput(f"{problem} ({cause}). {fix}".strip(), code) from None
