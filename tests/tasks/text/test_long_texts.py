"""Long texts get the library's own tokens, though the library is given only a little of them."""

import random

import pytest
import tokenizers
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers, processors, trainers

from enginesmith.core.errors import InvalidInput
from enginesmith.tasks.text.tokenizer import Tokenizer
from enginesmith.tasks.text.windows import Windows, widest_window

LENGTH = 64
PIECES = ["the", " cat", " sat", "a", "aa", "1", "12", ",", "'ll", " ", "\n", "猫", "é"]
PIECES += ["e", "\u0301", "\u0323", "\0", "-", "<mask>", "<ma", "</s>", "🐈"]
# As Llama 3's, which takes digits in threes.
PATTERN = Regex(r"'ll|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+|\s*\n+|\s+(?!\S)|\s+")


def mixture(seed, runs=40):
    chance = random.Random(seed)
    counts = [1, 1, 1, 1, 2, 3, 7, 60]
    return "".join(chance.choice(PIECES) * chance.choice(counts) for _ in range(runs))


def trained(model, normalizer=None, pre_tokenizer=None):
    made = tokenizers.Tokenizer(model)
    if normalizer:
        made.normalizer = normalizer
    made.pre_tokenizer = pre_tokenizer or pre_tokenizers.Metaspace()
    words = [*PIECES, "the cat sat", "aaaa", "111 121 212 112", "1,2,3", "0123456789abcdef"]
    options = {"special_tokens": ["<s>", "</s>", "<unk>"], "show_progress": False}
    is_bpe = isinstance(model, models.BPE)
    made.train_from_iterator(
        words, (trainers.BpeTrainer if is_bpe else trainers.WordPieceTrainer)(**options)
    )
    if pre_tokenizer is None:
        made.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
    return made


def byte_level():
    steps = [
        pre_tokenizers.Split(PATTERN, "isolated"),
        pre_tokenizers.ByteLevel(False, False, False),
    ]
    return trained(models.BPE(), normalizers.NFC(), pre_tokenizers.Sequence(steps))


def word_piece():
    model = models.WordPiece(unk_token="<unk>")
    return trained(model, normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer())


def unsplit_bpe():
    return trained(models.BPE(unk_token="<unk>"))


def unigram():
    pieces = ["<s>", "</s>", "<unk>", *"▁0123456789abcdefhst,é猫", "aa", "aaa", "▁cat", "11", ",2"]
    scored = [(piece, -1 - n / 7) for n, piece in enumerate(pieces)]
    made = tokenizers.Tokenizer(models.Unigram(scored, 2))
    made.normalizer = normalizers.NFKC()
    steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    made.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return made


class Metered:
    """Notes the texts that the library is given."""

    def __init__(self, library):
        self.library, self.texts = library, []

    def __getattr__(self, name):
        def encode(texts, **options):
            self.texts += texts
            return getattr(self.library, name)(texts, **options)

        return encode


@pytest.fixture(params=[word_piece, byte_level, unsplit_bpe, unigram])
def library(request):
    made = request.param()
    made.add_special_tokens([AddedToken("<mask>", lstrip=True), AddedToken("</s>", rstrip=True)])
    made.add_tokens(["---"])
    made.post_processor = processors.RobertaProcessing(("</s>", 1), ("<s>", 0))
    return made


@pytest.fixture
def ours(library, tmp_path):
    library.save(str(tmp_path / "tokenizer.json"))
    made = Tokenizer(tmp_path / "tokenizer.json")
    made._library, made._plain = Metered(made._library), None
    return made


def right_ids(library, text, side, length=LENGTH):
    library.enable_truncation(length, direction=side)
    return library.encode(*([text] if isinstance(text, str) else text)).ids


def test_no_text_beyond_a_window_changes_its_settled_tokens(library):
    def encode(text):
        return library.encode(text, add_special_tokens=False)

    windows, settled = Windows(library, encode), 0
    for seed in range(40):
        whole = encode(text := mixture(seed)).ids
        for size in range(20 + seed % 7, len(text), 23):
            start, end = (windows.settled_ids(text, size, side) for side in ("right", "left"))
            assert start == whole[: len(start)], (seed, size)
            assert end == whole[len(whole) - len(end) :], (seed, size)
            settled += bool(start) and bool(end)
    assert settled > 300


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("length", [LENGTH, LENGTH + 1])
def test_long_texts_and_pairs_are_cut_as_the_library_cuts_them(library, ours, side, length):
    long, longer = mixture(1, 200), mixture(2, 400)
    texts = [long, ("the cat", long), (long, "the cat"), (long, longer), (longer, long)]
    rows = ours.encode(texts, length, side)
    assert [row.ids for row in rows] == [right_ids(library, one, side, length) for one in texts]


def test_a_pair_has_its_types_with_no_post_processor(tmp_path):
    (library := word_piece()).save(str(tmp_path / "tokenizer.json"))
    (row,) = Tokenizer(tmp_path / "tokenizer.json").encode([("a", "the cat")], LENGTH, None)
    assert row[:2] == (library.encode("a", "the cat").ids, [0, 1, 1])


def test_a_long_word_at_the_start_does_not_have_the_rest_read(library, ours):
    start = random.Random(0).randbytes(5000).hex()
    (row,) = ours.encode([start + "1,2,3," * 700_000], LENGTH, "right")
    assert row.ids == right_ids(library, start + "1,2,3," * 1000, "right")
    assert sum(map(len, ours._library.texts)) < 40_000


@pytest.mark.parametrize("side", ["left", "right", None])
@pytest.mark.parametrize("endless", ["a", " "])
def test_an_endless_word_or_space_is_refused_without_reading_it_all(ours, endless, side):
    with pytest.raises(InvalidInput, match=r"Text 1 is too long to cut.*endless word") as raised:
        ours.encode(["the cat", endless * 2**22], LENGTH, side)
    assert raised.value.code == "text_too_long"
    assert max(map(len, ours._library.texts)) == widest_window(LENGTH)


def test_a_pair_of_endless_texts_is_refused_only_if_the_longer_one_matters(library, ours):
    pair = ("the cat " * 500_000, "a cat sat " * 400_000)
    (row,) = ours.encode([pair], LENGTH, "right")
    assert row.ids == right_ids(library, (pair[0][:999], pair[1][:999]), "right")
    with pytest.raises(InvalidInput, match="which text of the pair is longer"):
        ours.encode([pair], LENGTH + 1, "right")


@pytest.mark.parametrize("repeats", [1, 3000])
def test_a_query_is_tokenized_once_for_all_its_documents(library, ours, repeats):
    query = "the cat " * repeats
    pairs = [(query, f"a {n}") for n in range(2000)]
    rows = ours.encode(pairs, LENGTH, "right")
    assert sum(text.startswith("the cat") for text in ours._library.texts) == 1
    assert rows[1234].ids == right_ids(library, pairs[1234], "right")
