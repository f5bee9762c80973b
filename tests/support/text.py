"""A tiny tokenizer and tiny encoders, with their right answers worked out in numpy."""

import numpy as np
import onnx
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from tests.support.models import graph

WORDS = ["a", "the", "cat", "dog", "car", "road", "sat", "ran", "on", "is"]
WORDS += ["good", "bad", "pet", "fast", "slow", "big", "small", "🐈"]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *WORDS, "##s"]
WIDTH, POSITIONS = 8, 48

_random = np.random.default_rng(0)
WEIGHTS = {
    name: _random.normal(size=(rows, WIDTH)).astype(np.float32)
    for name, rows in {"words": len(VOCABULARY), "types": 2, "places": POSITIONS, "head": 3}.items()
}


def tokenizer(vocabulary=VOCABULARY):
    made = Tokenizer(models.WordPiece({t: n for n, t in enumerate(vocabulary)}, unk_token="[UNK]"))
    made.normalizer = normalizers.BertNormalizer()
    made.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    made.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", 2), ("[SEP]", 3)]
    )
    return made


def tokenizer_json(vocabulary=VOCABULARY):
    """With padding and truncation of its own, as published ones have, which must be ignored."""
    made = tokenizer(vocabulary)
    made.enable_padding(length=20)
    made.enable_truncation(5)
    return made.to_str().encode()


def encoder(classes=0, shape="batch, length"):
    """Each state depends on the text's mean, so padding shows unless the mask hides it.

    With `classes`, it gives `logits` from the first token.
    """
    output = f"float[{shape}, {WIDTH}] last_hidden_state"
    head = ""
    if classes:
        output = f"float[{shape.split(',')[0]}, {classes}] logits"
        head = """first = Gather <axis = 1> (last_hidden_state, zero)
            logits = Gemm <transB = 1> (first, head)"""
    model = graph(f"""
        g (int64[{shape}] input_ids, int64[{shape}] attention_mask, int64[{shape}] token_type_ids)
        => ({output}) <int64 zero = {{0}}, int64 one = {{1}}, int64[1] along = {{1}},
                       int64[1] last = {{2}}> {{
            sizes = Shape(input_ids)
            length = Gather(sizes, one)
            positions = Range(zero, length, one)
            of_words = Gather(words, input_ids)
            of_types = Gather(types, token_type_ids)
            of_places = Gather(places, positions)
            typed = Add(of_words, of_types)
            placed = Add(typed, of_places)
            states = Tanh(placed)
            flat = Cast <to = 1> (attention_mask)
            mask = Unsqueeze(flat, last)
            kept = Mul(states, mask)
            total = ReduceSum(kept, along)
            count = ReduceSum(mask, along)
            context = Div(total, count)
            last_hidden_state = Add(states, context)
            {head}
        }}""")
    weights = WEIGHTS | {"head": WEIGHTS["head"][:classes]}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(array, name) for name, array in weights.items() if array.size
    )
    return model


def encoding(text, max_length=POSITIONS, direction="right"):
    """By the library's own truncation."""
    library = tokenizer()
    library.enable_truncation(max_length, direction=direction)
    return library.encode(*([text] if isinstance(text, str) else text))


def states(ids, types=None):
    placed = WEIGHTS["words"][ids] + WEIGHTS["types"][types or 0] + WEIGHTS["places"][: len(ids)]
    return np.tanh(placed) + np.tanh(placed).mean(0)


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def means(texts, **cut):
    return np.array([states(encoding(text, **cut).ids).mean(0) for text in texts])


def logits(texts, classes, **cut):
    rows = [states(e.ids, e.type_ids)[0] for e in (encoding(text, **cut) for text in texts)]
    return np.array(rows) @ WEIGHTS["head"][:classes].T


def sentences(count, longest=40, seed=0):
    random = np.random.default_rng(seed)
    return [" ".join(random.choice(WORDS, random.integers(1, longest))) for _ in range(count)]


def tokenizer_part(content=None):
    return ("tokenizer", ("tokenizer.json", tokenizer_json() if content is None else content))
