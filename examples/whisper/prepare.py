"""Exports Whisper beside this file: `python prepare.py [openai/whisper-tiny]`.

The decoder takes one token a run, and all its shapes are fixed but for the batch. So any two
requests can share a run, however far each has come, and a GPU has few shapes to keep warm.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoProcessor, WhisperForConditionalGeneration


class Encoder(torch.nn.Module):
    def __init__(self, whisper):
        super().__init__()
        self.encoder = whisper.model.encoder

    def forward(self, features):
        return self.encoder(features).last_hidden_state


class Decoder(torch.nn.Module):
    def __init__(self, whisper):
        super().__init__()
        self.decoder, self.to_logits = whisper.model.decoder, whisper.proj_out

    def forward(self, token, position, audio, cache):
        """`cache` holds what each layer's self-attention was given at each earlier position."""
        places = torch.arange(cache.shape[2])
        is_now = (places == position[:, None])[:, :, None]
        is_later = (places > position[:, None])[:, None]
        state = self.decoder.embed_tokens(token)
        state = state + self.decoder.embed_positions.weight.index_select(0, position)
        caches = []
        for index, layer in enumerate(self.decoder.layers):
            query = layer.self_attn_layer_norm(state)
            caches.append(torch.where(is_now, query[:, None], cache[:, index]))
            state = state + attend(layer.self_attn, query, caches[-1], is_later)
            state = state + attend(layer.encoder_attn, layer.encoder_attn_layer_norm(state), audio)
            state = state + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(state))))
        return self.to_logits(self.decoder.layer_norm(state)), torch.stack(caches, 1)


def attend(attention, query, memory, is_hidden=None):
    """Computes one token's attention, with no stored keys and values.

    Their weights are applied to the one query and its result, not to each row of `memory`. That
    is the same sum, and a run then needs Whisper-tiny's 2.3 MB of audio, not 18 MB made from it.
    """
    heads = (attention.num_heads, attention.head_dim)
    key_weights = attention.k_proj.weight.unflatten(0, heads)
    value_weights = attention.v_proj.weight.unflatten(0, heads).mT
    query = (attention.q_proj(query) * attention.scaling).reshape(-1, *heads)
    scores = (query.transpose(0, 1) @ key_weights).transpose(0, 1) @ memory.mT
    if is_hidden is not None:
        scores = scores.masked_fill(is_hidden, -1e4)
    mixed = ((scores.softmax(-1) @ memory).transpose(0, 1) @ value_weights).transpose(0, 1)
    return attention.out_proj(mixed.flatten(1) + attention.v_proj.bias)


def export(module, inputs, output_names, path):
    batch = torch.export.Dim("batch")
    torch.onnx.export(
        module.eval(),
        kwargs=inputs,
        f=path,
        output_names=output_names,
        dynamic_shapes={name: {0: batch} for name in inputs},
        external_data=False,
        verbose=False,
    )


def write(repository, folder):
    whisper = WhisperForConditionalGeneration.from_pretrained(repository, dtype=torch.float32)
    config, processor = whisper.config, AutoProcessor.from_pretrained(repository)
    features = torch.zeros(2, config.num_mel_bins, 2 * config.max_source_positions)
    export(Encoder(whisper), {"features": features}, ["audio"], folder / "encoder.onnx")
    step = {
        "token": torch.tensor([0, 1]),
        "position": torch.tensor([0, 1]),
        "audio": torch.zeros(2, config.max_source_positions, config.d_model),
        "cache": torch.zeros(2, config.decoder_layers, config.max_target_positions, config.d_model),
    }
    export(Decoder(whisper), step, ["logits", "next_cache"], folder / "decoder.onnx")
    processor.tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    whisper.generation_config.to_json_file(folder / "generation_config.json")
    np.savez(
        folder / "constants.npz",
        mel_filters=processor.feature_extractor.mel_filters.astype(np.float32),
        cache_shape=step["cache"].shape[1:],
    )


if __name__ == "__main__":
    write(sys.argv[1] if sys.argv[1:] else "openai/whisper-tiny", Path(__file__).parent)
