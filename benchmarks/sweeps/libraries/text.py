"""The text models of sentence-transformers and transformers."""

import json
import tempfile
from functools import partial

import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from benchmarks.sweeps.libraries import vocabularies
from benchmarks.sweeps.libraries.case import Case
from benchmarks.sweeps.libraries.inputs import QUERY, TEXTS

WIDTH = 32
# With the usual 0.02, a seeded model would hardly look at its input.
SMALL = {"hidden_size": WIDTH, "intermediate_size": 48, "initializer_range": 0.2}
SMALL |= {"num_hidden_layers": 1, "num_attention_heads": 2}
T5 = {"d_model": WIDTH, "d_kv": 16, "d_ff": 48, "num_layers": 1, "num_heads": 2}
PROMPTS = {"query": "Find this: ", "document": "passage: "}
_ST, _HF = "sentence-transformers", "transformers"
_FLOAT = {"dtype": "float32"}


def saved(kind, tokenizer=vocabularies.wordpiece, dtype=torch.float32, **settings):
    """Returns the maker of a model of transformers, by its class's name."""

    def make(folder):
        tokens, model = tokenizer(), getattr(transformers, kind)
        small = T5 if kind.startswith("T5") else SMALL | {"max_position_embeddings": 98}
        ids = {f"{one}_token_id": getattr(tokens, f"{one}_token_id") for one in ("pad", "eos")}
        config = model.config_class(**small | ids | settings, vocab_size=len(tokens))
        model(config).to(dtype).save_pretrained(folder)
        tokens.save_pretrained(folder)

    return make


def sentences(pooling, *later, body=None, length=64, include_prompt=True, **settings):
    """Returns the maker of a model of sentence-transformers. `later` are makers of modules."""

    def make(folder):
        with tempfile.TemporaryDirectory() as scratch:
            (body or saved("BertModel"))(scratch)
            first = modules.Transformer(scratch, max_seq_length=length)
            pool = modules.Pooling(WIDTH, pooling, include_prompt=include_prompt)
            parts = [first, pool, *(module() for module in later)]
            model = SentenceTransformer(modules=parts, device="cpu", **settings)
            model.save(str(folder), create_model_card=False)

    return make


def cross_encoder(folder):
    with tempfile.TemporaryDirectory() as scratch:
        saved("BertForSequenceClassification", num_labels=1)(scratch)
        CrossEncoder(scratch, max_length=48).save(str(folder), create_model_card=False)


def with_own_code(folder):
    saved("BertModel", auto_map={"AutoModel": "own.Model"})(folder)
    (folder / "own.py").write_text("raise SystemExit('The code of the model has run.')")


def pickled(folder):
    saved("BertModel")(folder)
    torch.save(transformers.AutoModel.from_pretrained(folder).state_dict(), folder / "pickle")
    (folder / "pickle").rename(folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def headless(folder):
    saved("BertModel")(folder)
    config = json.loads((folder / "config.json").read_text())
    config["architectures"] = ["BertForSequenceClassification"]
    (folder / "config.json").write_text(json.dumps(config))


def vectors(rows, **asked):
    return {"kind": "embed", "texts": TEXTS, "asked": asked, "right": rows.tolist()}


def encoded(source, **options):
    model = SentenceTransformer(source, device="cpu", model_kwargs=_FLOAT)
    questions = [vectors(model.encode(TEXTS, **options))]
    for name in (name for name, prompt in model.prompts.items() if prompt):
        questions.append(vectors(model.encode(TEXTS, prompt_name=name), prompt_name=name))
    return questions


# For a bare encoder, sentence-transformers takes the mean, as the service does.
unit_mean = partial(encoded, normalize_embeddings=True)


def ranked(source):
    pairs = [(QUERY, text) for text in TEXTS]
    scores = CrossEncoder(source, device="cpu").predict(pairs, activation_fn=torch.nn.Sigmoid())
    return [{"kind": "rerank", "query": QUERY, "texts": TEXTS, "right": scores.tolist()}]


def classified(source):
    pipeline = transformers.pipeline("text-classification", source, device="cpu", **_FLOAT)
    right = pipeline(TEXTS, top_k=None, truncation=True)
    return [{"kind": "classify", "texts": TEXTS, "right": right}]


def tagged(source):
    pipeline = transformers.pipeline("token-classification", source, device="cpu")
    texts = TEXTS[:-1]
    right = [
        [
            {"label": one["entity_group"], "score": float(one["score"])}
            | {key: int(one[key]) for key in ("start", "end")}
            for one in row
        ]
        for row in pipeline(texts, aggregation_strategy="simple")
    ]
    return [{"kind": "entities", "texts": texts, "right": right}]


def _labels(*names):
    return {"id2label": dict(enumerate(names))}


def _qwen(side):
    return saved("Qwen3Model", partial(vocabularies.decoder, side), num_key_value_heads=1)


_unit, _dense = modules.Normalize, partial(modules.Dense, WIDTH, 24)
_roberta = saved("RobertaModel", vocabularies.roberta, type_vocab_size=1)
_t5 = saved("T5EncoderModel", vocabularies.unigram)
_cased = partial(vocabularies.wordpiece, lower=False)
_long = saved("BertModel", partial(vocabularies.wordpiece, 1024), max_position_embeddings=1024)
_MOODS, _TAGS = _labels("sad", "calm", "glad"), _labels("O", "B-PER", "I-PER", "B-LOC", "I-LOC")
_SEVERAL = {"problem_type": "multi_label_classification"}

_SENTENCE_MODELS = {
    "mean": ("mean, unit length", sentences("mean", _unit)),
    "cls": ("first token, any length", sentences("cls")),
    "max": ("max", sentences("max", _unit)),
    "sqrt": ("mean over the root of the length", sentences("mean_sqrt_len_tokens")),
    "weighted": ("mean weighted by position", sentences("weightedmean")),
    "joined": ("first token and mean, joined", sentences(("cls", "mean"), _unit)),
    "last": ("last token of Qwen3", sentences("lasttoken", _unit, body=_qwen("right"))),
    "last-left": ("last token, padded left", sentences("lasttoken", _unit, body=_qwen("left"))),
    "dense": ("Dense with tanh", sentences("cls", _dense, _unit)),
    "t5": ("T5's encoder, Dense", sentences("mean", _dense, _unit, body=_t5)),
    "layer-norm": ("LayerNorm", sentences("mean", partial(modules.LayerNorm, WIDTH))),
    "roberta": ("RoBERTa at its full length", sentences("mean", body=_roberta, length=96)),
    "truncated": ("truncate_dim", sentences("mean", truncate_dim=16)),
    "truncated-unit": ("truncate_dim after Normalize", sentences("mean", _unit, truncate_dim=16)),
    "prompts": (
        "named and default prompts",
        sentences("mean", _unit, prompts=PROMPTS, default_prompt_name="document"),
    ),
    "prompt-left-out": (
        "include_prompt: false",
        sentences("mean", _unit, prompts=PROMPTS, include_prompt=False),
    ),
    "prompt-left-out-dense": (
        "include_prompt: false, Dense",
        sentences("mean", _dense, _unit, prompts=PROMPTS, include_prompt=False),
    ),
    "long": ("1,024 tokens", sentences("mean", _unit, body=_long, length=1024)),
    "bfloat16": (
        "ModernBERT, saved in bfloat16",
        sentences("cls", _unit, body=saved("ModernBertModel", dtype=torch.bfloat16)),
    ),
}
_CLASSIFIERS = {
    "softmax": ("three classes", saved("BertForSequenceClassification", _cased, **_MOODS)),
    "multi-label": (
        "several labels to a text",
        saved("RobertaForSequenceClassification", vocabularies.roberta, **_MOODS, **_SEVERAL),
    ),
    "distilbert": ("DistilBERT", saved("DistilBertForSequenceClassification", **_MOODS)),
    "deberta": (
        "DeBERTa's relative positions",
        saved("DebertaV2ForSequenceClassification", relative_attention=True, **_MOODS),
    ),
}
_REFUSED = {
    "own-code": ("its own Python code", with_own_code, "--trust-remote-code"),
    "pickle": ("only a pickle", pickled, "--trust-pickle"),
    "headless": ("no weights for its head", headless, "classifier."),
    "masked": ("a head with no task", saved("BertForMaskedLM"), "--task embed"),
}

CASES = [
    *(Case(f"st-{name}", _ST, *rest, encoded) for name, rest in _SENTENCE_MODELS.items()),
    Case("st-cross-encoder", _ST, "CrossEncoder", cross_encoder, ranked),
    *(Case(f"text-{name}", _HF, *rest, classified) for name, rest in _CLASSIFIERS.items()),
    Case(
        "text-reranker",
        _HF,
        "one logit",
        saved("ElectraForSequenceClassification", num_labels=1),
        ranked,
    ),
    Case(
        "text-entities",
        _HF,
        "entities",
        saved("BertForTokenClassification", _cased, **_TAGS),
        tagged,
    ),
    Case("text-encoder", _HF, "a bare encoder", saved("MPNetModel"), unit_mean),
    Case(
        "text-masked-embed",
        _HF,
        "the encoder under a head",
        saved("BertForMaskedLM"),
        unit_mean,
        ("--task", "embed"),
    ),
    Case("text-trusted", _HF, "a trusted pickle", pickled, unit_mean, ("--trust-pickle",)),
    *(
        Case(f"text-{name}", _HF, covers, make, refusal=words)
        for name, (covers, make, words) in _REFUSED.items()
    ),
    Case("e5-small-v2", _ST, "real", "intfloat/e5-small-v2", encoded),
    Case("all-mpnet-base-v2", _ST, "real", "sentence-transformers/all-mpnet-base-v2", encoded),
    Case("bert-base-ner", _HF, "real", "dslim/bert-base-NER", tagged),
]
