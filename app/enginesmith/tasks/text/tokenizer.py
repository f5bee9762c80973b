"""Hugging Face's tokenizer.json: reading one, and turning texts into rows of tokens."""

import codecs
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from enginesmith.core.errors import InvalidInput, TooLarge

if TYPE_CHECKING:
    from tokenizers import Encoding

MAX_TOKENIZER_BYTES = 128 * 2**20

# One text, or a pair such as a query and a document.
Text = str | tuple[str, str]
Side = Literal["left", "right"]

# A tokenizer with no token for the unknown fails only on a character that it lacks.
_PROBE = "A naïve cat, 7 猫 🐈 \U00013000."
HOW_TO_SAVE = (
    'Make one with transformers: python -c "import transformers; '
    "transformers.AutoTokenizer.from_pretrained('MODEL').save_pretrained('FOLDER')\""
)
# Far above any language's mean, so a prefix of this many for each token nearly always suffices.
_CHARACTERS_PER_TOKEN = 16


class Tokens(NamedTuple):
    ids: list[int]
    # Which text of a pair each token is from. None stands for zeros.
    types: list[int] | None = None


class TooLong(Exception):
    def __init__(self, index: int) -> None:
        self.index = index


class Tokenizer:
    """Threads share one, so it is never reconfigured: rows are cut here, not by the library."""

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
        self.pad_id: int = next((n for n in (padding.get("pad_id"), *usual) if n is not None), 0)
        with _explained("invalid_tokenizer", "The tokenizer fails on ordinary text", HOW_TO_SAVE):
            single, pair = self._library.encode_batch_fast([_PROBE, (_PROBE, _PROBE)])
        self.example, self.example_pair = _tokens(single), _tokens(pair)
        # A post-processor's special tokens need not be in the vocabulary.
        ids = [*self._library.get_vocab().values(), *self.example_pair.ids]
        self.highest_id: int = max(ids, default=0)
        is_bert = isinstance(self._library.normalizer, tokenizers.normalizers.BertNormalizer)
        self._plain = _PlainTexts(self._library) if is_bert else None

    def special_count(self, is_pair: bool) -> int:
        return int(self._library.num_special_tokens_to_add(is_pair))

    def encode(self, texts: Sequence[Text], max_length: int, cut: Side | None) -> list[Tokens]:
        """Each in at most `max_length` tokens. With no side to `cut`, raises TooLong."""
        size = max_length * _CHARACTERS_PER_TOKEN + 1024
        kept = slice(-size, None) if cut == "left" else slice(size)
        clipped = [t[kept] if isinstance(t, str) else (t[0][kept], t[1][kept]) for t in texts]
        rows = []
        for index, encoding in enumerate(self._encode(clipped)):
            if clipped[index] != texts[index] and not _fills(encoding, texts[index], size):
                (encoding,) = self._encode([texts[index]])
            if len(encoding) <= max_length:
                rows.append(_tokens(encoding))
            elif cut:
                rows.append(_truncated(encoding, max_length, cut))
            else:
                raise TooLong(index)
        return rows

    def _encode(self, texts: Sequence[Text]) -> list["Encoding"]:
        library = self._library
        if self._plain and (normalized := self._plain.normalized(texts)):
            library, texts = self._plain.library, normalized
        with _explained("tokenizer_failed", "The model's tokenizer fails on this text"):
            return list(library.encode_batch_fast(texts))


class _PlainTexts:
    """BERT's normalizer takes 40% of the time, and at most lowers the case of printable ASCII."""

    def __init__(self, whole: Any) -> None:
        self._lowers = whole.normalizer.lowercase
        # It shares the vocabulary, and has no normalizer.
        self.library = type(whole)(whole.model)
        self.library.pre_tokenizer = whole.pre_tokenizer
        self.library.post_processor = whole.post_processor
        # A text that may hold an added token, such as [MASK], is not plain.
        added = [token.content for token in whole.get_added_tokens_decoder().values()]
        added += [whole.normalizer.normalize_str(content) for content in added]
        openers = "".join(content[:1] for content in added).lower()
        plain = {chr(code) for code in range(32, 127) if chr(code).lower() not in openers}
        self._is_plain = plain.issuperset

    def normalized(self, texts: Sequence[Text]) -> list[str] | None:
        """None unless all are plain."""
        plain = [text for text in texts if isinstance(text, str) and self._is_plain(text)]
        if len(plain) < len(texts):
            return None
        return [text.lower() for text in plain] if self._lowers else plain


def _tokens(encoding: "Encoding") -> Tokens:
    types = encoding.type_ids
    return Tokens(encoding.ids, types if any(types) else None)


def _fills(encoding: "Encoding", text: Text, size: int) -> bool:
    """Whether each part that was clipped to `size` still has more tokens than a row holds."""
    owners = encoding.sequence_ids
    parts = enumerate([text] if isinstance(text, str) else text)
    return all(
        owners.count(n) > size // _CHARACTERS_PER_TOKEN for n, part in parts if len(part) > size
    )


def _truncated(encoding: "Encoding", max_length: int, cut: Side) -> Tokens:
    """As the library's `longest_first`: special tokens stay, and the longer text gives way."""
    owners = encoding.sequence_ids
    texts = [[place for place, owner in enumerate(owners) if owner == n] for n in (0, 1)]
    room = max(max_length - owners.count(None), 0)
    shorter, longer = sorted(texts, key=len)
    share = min(len(shorter), room // 2)
    dropped = set()
    for places, count in ((shorter, share), (longer, room - share)):
        dropped.update(places[count:] if cut == "right" else places[: len(places) - count])
    ids, types = _tokens(encoding)
    kept = [place for place in range(len(ids)) if place not in dropped]
    return Tokens([ids[place] for place in kept], types and [types[place] for place in kept])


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
