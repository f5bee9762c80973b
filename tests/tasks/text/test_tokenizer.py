"""Rows of tokens against the library's own, and files that are not tokenizers."""

import codecs
import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import AddedToken, normalizers

from enginesmith.core.errors import InvalidInput
from enginesmith.tasks.text.tokenizer import Tokenizer
from tests.support import text

phrases = st.lists(st.sampled_from([*text.WORDS, "cats", "?", "猫"]), max_size=24).map(" ".join)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    path = tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"
    path.write_bytes(codecs.BOM_UTF8 + text.tokenizer_json())
    return Tokenizer(path)


@given(
    phrases | st.tuples(phrases, phrases), st.integers(5, 30), st.sampled_from(["left", "right"])
)
@example("a cat " * 5000 + "ran", 9, "right")
@example("a cat " * 5000 + "ran", 9, "left")
@example(" " * 5000 + "a cat" + " " * 5000, 9, "right")
@example((" " * 5000 + "a cat", "the dog " * 5000), 9, "right")
def test_rows_are_cut_as_the_library_cuts_them(tokenizer, given_text, length, side):
    right = text.encoding(given_text, length, side)
    ((ids, types, _),) = tokenizer.encode([given_text], length, side)
    assert (ids, types or [0] * len(ids)) == (right.ids, right.type_ids)


@pytest.fixture(scope="module", params=[True, False], ids=["uncased", "cased"])
def with_added_tokens(request, tmp_path_factory):
    letters = [chr(code) for code in range(33, 127)]
    made = text.tokenizer([*text.VOCABULARY[:4], *letters, *(f"##{one}" for one in letters)])
    made.normalizer = normalizers.BertNormalizer(lowercase=request.param, strip_accents=True)
    made.add_special_tokens(["[SEP]", "<s>"])
    # A token that began with 猫 would be normalized to " 猫 ", and no text with a space be plain.
    made.add_tokens(["Éa", AddedToken("Zz", normalized=False), "é猫"])
    made.save(str(path := tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"))
    return Tokenizer(path), type(made).from_file(str(path))


@given(
    st.lists(
        st.lists(
            st.sampled_from(["[SEP]", "[sep]", "<s>", "ea", "EA", "Zz", "zz", "A Cat", "É", "猫"])
            | st.text(st.characters(max_codepoint=128), max_size=6),
            max_size=4,
        ).map("".join),
        min_size=1,
        max_size=2,
    )
)
@example(["A Cat", "A Dog!"])
@example(["Ea"])
@example(["Zz"])
@example(["a\x7fb\x0bc"])
def test_plain_texts_get_the_library_s_own_tokens(with_added_tokens, texts):
    ours, library = with_added_tokens
    right = [one.ids for one in library.encode_batch(texts)]
    assert [row.ids for row in ours.encode(texts, 99, None)] == right


def test_a_long_text_is_named_where_none_may_be_cut(tokenizer):
    assert len(tokenizer.encode(["a cat sat"], 5, None)[0].ids) == 5
    with pytest.raises(InvalidInput, match="Text 1 has more than 5") as raised:
        tokenizer.encode(["a cat sat", "a cat sat on"], 5, None)
    assert raised.value.code == "text_too_long"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"[PAD]\n[UNK]\ncat\n", "vocab.txt"),
        (b"\n\x0e\n\x05<unk>\x15\xff", "SentencePiece"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (json.dumps({"do_lower_case": True}).encode(), "tokenizer_config.json"),
        (text.tokenizer_json()[:-20], "EOF"),
        (text.tokenizer_json(["[PAD]", "cat"]), "Missing [UNK]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_refused_with_its_cause(tmp_path, content, cause):
    (tmp_path / "t").write_bytes(content)
    with pytest.raises(InvalidInput) as raised:
        Tokenizer(tmp_path / "t")
    assert (raised.value.code, cause in raised.value.message) == ("invalid_tokenizer", True)
