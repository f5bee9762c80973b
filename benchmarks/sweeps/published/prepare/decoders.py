"""The two decoders of an encoder-decoder, with the inputs and outputs that Optimum gives them.

Each function writes its model to `path`, and returns its requests.
"""

from functools import cache

import numpy as np
import torch
import transformers

from benchmarks.sweeps.published import cases
from benchmarks.sweeps.published.models import MODELS
from benchmarks.sweeps.published.prepare.sources import Call, confirmed, trace
from benchmarks.sweeps.published.prepare.speech import WHISPER, spectrograms
from benchmarks.sweeps.published.prepare.text import SENTENCES, T5

_NEW = {0: "batch_size", 1: "decoder_sequence_length"}
_ENCODED = {0: "batch_size", 1: "encoder_sequence_length"}
_PARTS = [(side, part) for side in ("decoder", "encoder") for part in ("key", "value")]


class _Decoder:
    def __init__(self, model, first_requests):
        self._model, self._first_requests = model.eval(), first_requests
        layers = range(model.config.num_hidden_layers)
        self._caches = [f"{layer}.{side}.{part}" for layer in layers for side, part in _PARTS]

    def write_first(self, path):
        module = self._write(path, self._first_requests[-1], self._caches)
        return confirmed(module, path, self._first_requests)

    def write_later(self, path):
        """It has no requests of its own: the sweep decodes on from the first decoder's."""
        first = path.parents[1] / MODELS[path.parent.stem].follows
        request = self._first_requests[-1]
        answer = cases.answerer(first)(request)
        example = {name: array for name, array in request.items() if "hidden" not in name}
        # Several new tokens after a past, so that the trace takes the general path.
        example["input_ids"] = request["input_ids"][:, :1].repeat(3, 1)
        example |= {f"past_key_values.{name}": answer[f"present.{name}"] for name in self._caches}
        module = self._write(path, example, [name for name in self._caches if "decoder" in name])
        requests, _ = cases.decoded(path.parent)
        confirmed(module, path, [{name: one[name] for name in example} for one in requests[::8]])
        return []

    def _write(self, path, example, presents):
        def step(model, *tensors):
            outputs = self._step(model, dict(zip(example, tensors, strict=True)))
            return outputs["logits"], *(outputs[name] for name in presents)

        axes = {name: _NEW if name == "input_ids" else _ENCODED for name in example}
        axes["logits"] = _NEW
        for name in self._caches:
            is_own = "decoder" in name
            past = "past_decoder_sequence_length" if is_own else _ENCODED[1]
            if f"past_key_values.{name}" in example:
                axes[f"past_key_values.{name}"] = {0: "batch_size", 2: past}
            if name in presents:
                axes[f"present.{name}"] = {0: "batch_size", 2: f"{past} + 1" if is_own else past}
        module, outputs = Call(self._model, step), [f"present.{name}" for name in presents]
        # Folding would store the tied embedding twice.
        trace(module, path, example, axes, ["logits", *outputs], do_constant_folding=False)
        return module

    def _step(self, model, inputs):
        sides = {"decoder": transformers.DynamicCache(), "encoder": transformers.DynamicCache()}
        encoded = inputs.get("encoder_hidden_states")
        if encoded is None:
            for name in self._caches[::2]:
                layer, side, _ = name.split(".")
                stem = f"past_key_values.{layer}.{side}"
                sides[side].update(inputs[f"{stem}.key"], inputs[f"{stem}.value"], int(layer))
            # Only its shape is read.
            encoded = inputs["past_key_values.0.encoder.key"].transpose(1, 2).flatten(2)
        logits = model(
            encoder_outputs=transformers.modeling_outputs.BaseModelOutput(encoded),
            attention_mask=inputs.get("encoder_attention_mask"),
            decoder_input_ids=inputs["input_ids"],
            past_key_values=transformers.EncoderDecoderCache(*sides.values()),
            use_cache=True,
        ).logits
        outputs = {"logits": logits}
        for side, layers in sides.items():
            for index, layer in enumerate(layers.layers):
                outputs |= {
                    f"{index}.{side}.key": layer.keys,
                    f"{index}.{side}.value": layer.values,
                }
        return outputs


@cache
@torch.no_grad()
def _t5():
    tokenizer = transformers.AutoTokenizer.from_pretrained(T5)
    model = transformers.T5ForConditionalGeneration.from_pretrained(T5, attn_implementation="eager")
    requests = []
    for texts, prompt in ((SENTENCES[3:4], ""), (SENTENCES[4:7], ""), (SENTENCES[:1] * 2, "Die")):
        texts = [f"translate English to German: {text}" for text in texts]
        tokens = tokenizer(texts, padding=True, return_tensors="pt")
        start = [tokenizer.pad_token_id, *tokenizer.encode(prompt, add_special_tokens=False)]
        requests.append(
            {
                "input_ids": np.array([start] * len(texts)),
                "encoder_attention_mask": tokens.attention_mask.numpy(),
                "encoder_hidden_states": model.encoder(**tokens).last_hidden_state.numpy(),
            }
        )
    return _Decoder(model, requests)


@cache
@torch.no_grad()
def _whisper():
    tokenizer = transformers.AutoTokenizer.from_pretrained(WHISPER)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(
        WHISPER, attn_implementation="eager"
    )
    prompt = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
    start = tokenizer.encode(prompt, add_special_tokens=False)
    requests = []
    for texts in (SENTENCES[1:2], [SENTENCES[0], SENTENCES[4]]):
        encoded = model.model.encoder(torch.from_numpy(spectrograms(texts))).last_hidden_state
        requests.append(
            {"input_ids": np.array([start] * len(texts)), "encoder_hidden_states": encoded.numpy()}
        )
    return _Decoder(model, requests)


def t5_decoder(path):
    return _t5().write_first(path)


def t5_cache(path):
    return _t5().write_later(path)


def whisper_decoder(path):
    return _whisper().write_first(path)


def whisper_cache(path):
    return _whisper().write_later(path)
