"""Models of speech. Each function writes its model to `path`, and returns its requests."""

import json
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import onnxruntime
import transformers
from huggingface_hub import hf_hub_download
from piper import PiperVoice
from scipy.signal import resample_poly

from benchmarks.sweeps.published.prepare.sources import Call, confirmed, session, trace, wheel
from benchmarks.sweeps.published.prepare.text import PARAGRAPH, SENTENCES

RATE = 16000
WHISPER = "openai/whisper-tiny"
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


@cache
def _voice():
    onnxruntime.set_seed(0)
    files = [hf_hub_download("rhasspy/piper-voices", VOICE + end) for end in ("", ".json")]
    return PiperVoice.load(*files)


@cache
def _spoken(text):
    chunks = list(_voice().synthesize(text))
    sound = np.concatenate([chunk.audio_float_array for chunk in chunks])
    return resample_poly(sound, RATE, chunks[0].sample_rate).astype(np.float32)


def piper(path):
    shutil.copyfile(hf_hub_download("rhasspy/piper-voices", VOICE), path)
    voice, requests = _voice(), []
    for texts in (["Good morning to you."], ["Yes."], SENTENCES[:1], SENTENCES[3:4], SENTENCES[:2]):
        rows = [voice.phonemes_to_ids(voice.phonemize(text)[0]) for text in texts]
        lengths = np.array([len(row) for row in rows])
        ids = np.array([row + [0] * (lengths.max() - len(row)) for row in rows])
        scales = np.array([0.667, 1, 0.8], np.float32)
        requests.append({"input": ids, "input_lengths": lengths, "scales": scales})
    return requests


def kokoro(path):
    """It speaks in a seeded voice."""
    repository = "onnx-community/Kokoro-82M-v1.0-ONNX"
    shutil.copyfile(hf_hub_download(repository, "onnx/model_quantized.onnx"), path)
    tokenizer = json.loads(Path(hf_hub_download(repository, "tokenizer.json")).read_bytes())
    vocabulary, requests = tokenizer["model"]["vocab"], []
    style = np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype(np.float32)
    for text, speed in (("Yes.", 1), ("Good morning to you.", 0.8), (SENTENCES[0], 1.2)):
        ids = [vocabulary[sign] for sign in _voice().phonemize(text)[0] if sign in vocabulary]
        speeds = np.array([speed], np.float32)
        requests.append({"input_ids": np.array([[0, *ids, 0]]), "style": style, "speed": speeds})
    return requests


def silero_vad(path):
    """Steps of streams that begin in silence: 512 new samples each, after the last 64."""
    path.write_bytes(wheel("silero-vad==6.3").read("silero_vad/data/silero_vad.onnx"))
    detector, requests = session(path), []
    for streams, kept in ((1, (0, 4, 5, 20, 39)), (3, (0, 12)), (8, (30,))):
        sound = np.stack([np.pad(_spoken(s), (2048, 0))[: 2 * RATE] for s in SENTENCES[:streams]])
        sound += np.random.default_rng(0).normal(0, 0.002, sound.shape)
        state = np.zeros((2, streams, 128), np.float32)
        for step in range(max(kept) + 1):
            window = sound[:, 512 * step : 512 * step + 576].copy()
            request = {"input": window, "state": state, "sr": np.array(RATE)}
            requests += [request] * (step in kept)
            _, state = detector.run(None, request)
    return requests


def spectrograms(texts):
    """Speaks each text, and returns what Whisper takes of it."""
    extract = transformers.AutoFeatureExtractor.from_pretrained(WHISPER)
    clips = [_spoken(text) for text in texts]
    return extract(clips, sampling_rate=RATE, return_tensors="np").input_features


def whisper_encoder(path):
    module = Call(
        transformers.WhisperModel.from_pretrained(WHISPER).encoder,
        lambda model, features: model(features).last_hidden_state,
    )
    batches = (SENTENCES[:1], [PARAGRAPH], SENTENCES[1:3])
    requests = [{"input_features": spectrograms(texts)} for texts in batches]
    axes = {name: {0: "batch"} for name in ("input_features", "last_hidden_state")}
    trace(module, path, requests[0], axes, ["last_hidden_state"])
    return confirmed(module, path, requests)


def wake_word_embedding(path):
    """It takes windows of 76 frames from the package's own spectrogram model."""
    package, models = wheel("openwakeword==0.4.0"), "openwakeword/resources/models"
    path.write_bytes(package.read(f"{models}/embedding_model.onnx"))
    spectrogram = session(package.read(f"{models}/melspectrogram.onnx"))
    frames = spectrogram.run(None, {"input": _spoken(SENTENCES[3])[None] * 32767})[0].squeeze()
    windows = np.stack([frames[8 * n : 8 * n + 76, :, None] / 10 + 2 for n in range(24)])
    return [{"input_1": some} for some in (windows[:1], windows[1:2], windows[4:8], windows[8:])]
