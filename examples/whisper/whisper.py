"""Turns speech into text with Whisper, and yields the text as it is decoded."""

import asyncio
import io
import json
from pathlib import Path

import numpy as np
import soundfile
import soxr
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from enginesmith.pipeline import BadRequest

INPUTS = {"audio": "FILE", "language": "BYTES?"}
OUTPUTS = {"text": "BYTES[-1]"}

HERE = Path(__file__).parent
TOKENIZER = Tokenizer.from_file(str(HERE / "tokenizer.json"))
CONFIG = json.loads((HERE / "generation_config.json").read_text())
with np.load(HERE / "constants.npz") as constants:
    MEL_FILTERS, CACHE_SHAPE = constants["mel_filters"], constants["cache_shape"]

LANGUAGES = {name.strip("<|>"): token for name, token in CONFIG["lang_to_id"].items()}
START, END = CONFIG["decoder_start_token_id"], CONFIG["eos_token_id"]
NO_TIMES = CONFIG["no_timestamps_token_id"]
# The tokens from here on stand for times, two frames apart.
TIME_ZERO = NO_TIMES + 1
# A frame is 400 samples, and one begins every 160. The encoder takes a window of 30 seconds.
RATE, FRAME, HOP, WINDOW = 16_000, 400, 160, 3000
LONGEST_SECONDS = 3600


async def infer(inputs, models):
    language = language_token(inputs["language"]) if "language" in inputs else None
    features = await asyncio.to_thread(lambda: spectrogram(read_sound(inputs["audio"])))
    stream = DecodeStream(skip_special_tokens=True)
    async for tokens in transcribe(features, language, models):
        # The stream holds back a character until it has all its bytes.
        pieces = [stream.step(TOKENIZER, token) for token in tokens if token < END]
        if text := "".join(filter(None, pieces)):
            yield {"text": [text]}


async def transcribe(features, language, models):
    """Yields tokens as soon as they are final."""
    frames, first_frame = features.shape[1], 0
    is_timed = frames > WINDOW
    while first_frame < frames:
        window = features[:, first_frame : first_frame + WINDOW]
        window = np.pad(window, [(0, 0), (0, WINDOW - window.shape[1])])
        encoded = await models["whisper-encoder"](features=window[None])
        decoder = Decoder(models["whisper-decoder"], encoded["audio"])
        logits = await decoder.feed(START)
        language = language or max(LANGUAGES.values(), key=logits.__getitem__)
        await decoder.feed(language)
        logits = await decoder.feed(CONFIG["task_to_id"]["transcribe"])
        if not is_timed:
            logits = await decoder.feed(NO_TIMES)

        tokens, sent = [], 0
        while (token := choose(logits, tokens, is_timed)) != END:
            tokens.append(token)
            # Two times in a row end one phrase and begin the next.
            if not is_timed or last_are_times(tokens) == [True, True]:
                yield tokens[sent:]
                sent = len(tokens)
            if decoder.position + 1 == CONFIG["max_length"]:
                break
            logits = await decoder.feed(token)

        if is_timed and sent and last_are_times(tokens) != [False, True]:
            # The window cut off a phrase, so the next window begins where that phrase does.
            first_frame += 2 * (tokens[sent - 2] - TIME_ZERO)
        else:
            yield tokens[sent:]
            first_frame += WINDOW


class Decoder:
    """Decodes one window. Its audio and its cache stay in shared memory from call to call."""

    def __init__(self, model, audio):
        self.model, self.audio = model, audio
        self.cache, self.position = np.zeros((1, *CACHE_SHAPE), np.float32), 0

    async def feed(self, token):
        """Returns the logits of the token that follows."""
        step = await self.model(
            token=[token], position=[self.position], audio=self.audio, cache=self.cache
        )
        self.cache, self.position = step["next_cache"], self.position + 1
        return step["logits"][0]


def choose(logits, tokens, is_timed):
    """Returns the likeliest token that may follow `tokens`."""
    logits[CONFIG["suppress_tokens"]] = -np.inf
    if not tokens:
        logits[CONFIG["begin_suppress_tokens"]] = -np.inf
    if not is_timed:
        return int(logits.argmax())

    # A phrase is a time, its words, and a later time.
    words, times = logits[:NO_TIMES], logits[TIME_ZERO:]
    if not tokens:
        return TIME_ZERO + int(times[: CONFIG["max_initial_timestamp_index"] + 1].argmax())
    latest = max(tokens) - TIME_ZERO
    if last_are_times(tokens) == [False, True]:
        words[:END] = times[:latest] = -np.inf
    elif tokens[-1] >= TIME_ZERO:
        times[:] = -np.inf
    else:
        times[: latest + 1] = -np.inf
    # Neighbouring times split the vote, so they count together against the best word.
    is_time = np.logaddexp.reduce(times) > words.max()
    return TIME_ZERO + int(times.argmax()) if is_time else int(words.argmax())


def last_are_times(tokens):
    return [token >= TIME_ZERO for token in tokens[-2:]]


def language_token(text):
    code = str(text.item()).strip().lower()
    if code not in LANGUAGES:
        raise BadRequest(f"'language' must be one of: {', '.join(LANGUAGES)}.")
    return LANGUAGES[code]


def read_sound(file):
    """Returns a file's samples, as one channel at Whisper's rate."""
    try:
        with soundfile.SoundFile(io.BytesIO(file)) as sound:
            if sound.frames > LONGEST_SECONDS * sound.samplerate:
                raise BadRequest(f"'audio' is over {LONGEST_SECONDS} seconds long. Split it.")
            # All at once, as soundfile damages an MP3 that it reads in blocks.
            channels = sound.read(dtype="float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        message = f"'audio' must be a WAV, MP3, FLAC or Ogg file. {error.error_string}"
        raise BadRequest(message) from error
    if not len(channels):
        raise BadRequest("'audio' holds no sound.")
    return soxr.resample(sum(channels.T) / sound.channels, sound.samplerate, RATE)


def spectrogram(samples):
    """Returns the log-mel features of at least one window, with a column for each frame."""
    samples = np.pad(samples, (0, max(WINDOW * HOP - len(samples), 0)))
    padded = np.pad(samples, FRAME // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, FRAME)[::HOP][:-1]
    taper = np.hanning(FRAME + 1)[:-1].astype(np.float32)
    blocks = (frames[first : first + WINDOW] * taper for first in range(0, len(frames), WINDOW))
    power = np.concatenate([np.abs(np.fft.rfft(block)) ** 2 @ MEL_FILTERS for block in blocks])
    levels = np.log10(power.T.clip(1e-10))
    return (levels.clip(levels.max() - 8) + 4) / 4
