"""Small tokenizers of the usual kinds, made with no download."""

import string

import transformers
from tokenizers import pre_tokenizers

_WORDS = [
    "the",
    "at",
    "of",
    "in",
    "to",
    "and",
    "it",
    "for",
    "is",
    "my",
    "an",
    "then",
    "part",
    "leaves",
    "ferry",
    "dough",
    "hour",
    "about",
]
_LETTERS = string.ascii_letters + string.digits + string.punctuation
_BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())


def _numbered(tokens):
    return {token: number for number, token in enumerate(dict.fromkeys(tokens))}


def wordpiece(length=96, lower=True):
    pieces = [*_WORDS, *_LETTERS, *(f"##{letter}" for letter in _LETTERS)]
    vocabulary = _numbered(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *pieces])
    return transformers.BertTokenizer(vocabulary, do_lower_case=lower, model_max_length=length)


def roberta(length=96):
    vocabulary = _numbered(["<s>", "<pad>", "</s>", "<unk>", *_BYTES, "th", "the", "<mask>"])
    merges = [("t", "h"), ("th", "e")]
    return transformers.RobertaTokenizer(vocabulary, merges, model_max_length=length)


def decoder(side):
    vocabulary = _numbered([*_BYTES, "<|endoftext|>"])
    return transformers.Qwen2Tokenizer(vocabulary, [], model_max_length=96, padding_side=side)


def clip():
    ends = [f"{one}</w>" for one in _BYTES]
    vocabulary = _numbered([*_BYTES, *ends, "<|startoftext|>", "<|endoftext|>"])
    return transformers.CLIPTokenizer(vocabulary, [], model_max_length=77)


def unigram(**options):
    pieces = ["▁", *(f"▁{word}" for word in _WORDS), *_LETTERS]
    vocabulary = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *((one, -3.0) for one in pieces)]
    return transformers.T5Tokenizer(vocabulary, extra_ids=0, model_max_length=64, **options)
