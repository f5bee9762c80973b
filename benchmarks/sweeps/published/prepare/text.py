"""Models of text. Each function writes its model to `path`, and returns its requests."""

import shutil

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

from benchmarks.sweeps.published.prepare.sources import Call, confirmed, export, trace

SENTENCES = [
    "The ferry leaves the harbour at seven.",
    "Rain is expected in the north, with strong winds along the coast by evening.",
    "How long should bread rest before it goes into the oven?",
    "Let the dough rise for about an hour, until it has doubled, and then bake it at 220 degrees.",
    "Invoice 4821 is overdue.",
    "The committee met on Tuesday and agreed to repair the old bridge rather than replace it.",
    "A cat slept on the warm bonnet of a parked car.",
    "Our train was late, so we missed the first act and waited in the lobby until the interval.",
]
PARAGRAPH = " ".join(SENTENCES)
T5 = "google-t5/t5-small"
TOKENS = {0: "batch", 1: "sequence"}


def _encoded(repository, names, queries=False):
    """From one word to 512 tokens, alone and in padded batches."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    batches = [
        SENTENCES[:1],
        ["Hello"],
        SENTENCES[1:2],
        SENTENCES[3:4],
        SENTENCES[4:7],
        SENTENCES,
        [PARAGRAPH],
        [" ".join([PARAGRAPH] * 5)],
    ]
    requests = []
    for texts in batches:
        sides = ([SENTENCES[2]] * len(texts), texts) if queries else (texts,)
        tokens = tokenizer(*sides, padding=True, truncation=True, max_length=512)
        requests.append({name: np.array(tokens[name], np.int64) for name in names})
    return requests


BERT_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


def minilm(path, file="onnx/model.onnx"):
    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", file), path)
    return _encoded("sentence-transformers/all-MiniLM-L6-v2", BERT_INPUTS)


def minilm_quantized(path):
    return minilm(path, "onnx/model_quantized.onnx")


def minilm_q4(path):
    """Made as a published `model_q4.onnx` is: blocks of 32 weights in 4 bits, on fp32 values."""
    requests = minilm(path)
    quantizer = MatMulNBitsQuantizer(str(path), block_size=32, is_symmetric=True)
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))
    return requests


def cross_encoder(path):
    repository = "cross-encoder/ms-marco-MiniLM-L6-v2"
    module = Call(
        transformers.AutoModelForSequenceClassification.from_pretrained(repository),
        lambda model, *tensors: model(**dict(zip(BERT_INPUTS, tensors, strict=True))).logits,
    )
    requests = _encoded(repository, BERT_INPUTS, queries=True)
    export(module, path, requests[4], dict.fromkeys(BERT_INPUTS, TOKENS), ["logits"])
    return confirmed(module, path, requests)


def t5_encoder(path):
    module = Call(
        transformers.T5EncoderModel.from_pretrained(T5),
        lambda model, ids, mask: model(input_ids=ids, attention_mask=mask).last_hidden_state,
    )
    requests = _encoded(T5, BERT_INPUTS[:2])
    axes = dict.fromkeys([*BERT_INPUTS[:2], "last_hidden_state"], TOKENS)
    trace(module, path, requests[4], axes, ["last_hidden_state"])
    return confirmed(module, path, requests)


def _step(model, ids, mask, positions, *past):
    cache = transformers.DynamicCache()
    for layer in range(len(past) // 2):
        cache.update(past[2 * layer], past[2 * layer + 1], layer)
    logits = model(ids, past_key_values=cache, attention_mask=mask, position_ids=positions).logits
    return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


def gpt2_cache(path):
    repository = "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    module = Call(transformers.AutoModelForCausalLM.from_pretrained(repository), _step).eval()
    layers = [f"{layer}.{part}" for layer in range(6) for part in ("key", "value")]
    pasts, presents = ([f"{side}.{n}" for n in layers] for side in ("past_key_values", "present"))

    def decode(prompts, steps):
        """The request of each step of greedy decoding."""
        tokens = tokenizer(prompts, padding=True, return_tensors="np")
        ids, mask = tokens["input_ids"], tokens["attention_mask"]
        past = [np.zeros((len(prompts), 12, 0, 64), np.float32)] * len(pasts)
        for _ in range(steps):
            positions = np.maximum(mask.cumsum(1) - 1, 0)[:, -ids.shape[1] :].copy()
            request = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
            request |= dict(zip(pasts, past, strict=True))
            yield request
            with torch.no_grad():
                logits, *past = (t.numpy() for t in module(*map(torch.tensor, request.values())))
            ids = logits[:, -1:].argmax(-1)
            mask = np.concatenate([mask, np.ones_like(ids)], axis=1)

    one, two = list(decode(SENTENCES[:1], 20)), list(decode(SENTENCES[1:3], 3))
    requests = [*one[:3], one[-1], two[0], two[-1], *decode(["The"], 2)]
    requests += list(decode([PARAGRAPH], 2))
    axes = dict.fromkeys(["input_ids", "position_ids", "logits"], TOKENS)
    axes |= {"attention_mask": {0: "batch", 1: "total_sequence"}}
    axes |= {name: {0: "batch", 2: "past_sequence"} for name in pasts}
    axes |= {name: {0: "batch", 2: "total_sequence"} for name in presents}
    # Several new tokens after a past, so that the trace takes the general path.
    example = two[-1] | {name: two[-1][name].repeat(2, 1) for name in ("input_ids", "position_ids")}
    example["attention_mask"] = np.pad(example["attention_mask"], [(0, 0), (0, 1)], "edge")
    # Folding would store the tied embedding twice, at 154 MB each.
    trace(module, path, example, axes, ["logits", *presents], do_constant_folding=False)
    return confirmed(module, path, requests)
