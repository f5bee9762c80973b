"""Speaks seeded sentences with Piper's voices, and saves them as people's sound files are."""

import io
import itertools

import numpy as np
import onnxruntime
import soundfile
import soxr
from huggingface_hub import hf_hub_download
from piper import PiperVoice

from benchmarks.pipeline_examples.pages import sentences

VOICES = (
    "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
    "en/en_US/john/medium/en_US-john-medium.onnx",
)
# The least seconds of speech, the format, the rate and the channels.
KINDS = (
    (5, "wav", 16_000, 1),
    (20, "flac", 48_000, 2),
    (65, "mp3", 44_100, 2),
    (2, "wav", 8_000, 1),
    (10, "mp3", 22_050, 1),
    (31, "wav", 44_100, 1),
    (12, "wav", 48_000, 6),
    (100, "flac", 16_000, 1),
)


def clips(seed, count):
    """Yields a name and a file for each clip."""
    onnxruntime.set_seed(seed)
    rng = np.random.default_rng(seed)
    prose = sentences(rng)
    voices = [
        PiperVoice.load(
            *(hf_hub_download("rhasspy/piper-voices", v + end) for end in ("", ".json"))
        )
        for v in VOICES
    ]
    for index, (seconds, kind, rate, channels) in zip(range(count), itertools.cycle(KINDS)):
        voice, sound = voices[rng.integers(len(voices))], np.empty(0)
        while len(sound) < seconds * rate:
            for chunk in voice.synthesize(next(prose)):
                speech = soxr.resample(chunk.audio_float_array, chunk.sample_rate, rate)
                sound = np.concatenate([sound, speech, np.zeros(int(rng.uniform(0.1, 1) * rate))])
        sound = sound[:, None] * rng.uniform(0.3, 0.8, channels)
        stream = io.BytesIO()
        soundfile.write(stream, sound + rng.normal(0, 0.003, sound.shape), rate, format=kind)
        yield f"{index}-{len(sound) // rate}s-{rate}x{channels}.{kind}", stream.getvalue()
