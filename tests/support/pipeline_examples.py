"""Tiny stand-ins for the models of examples/ocr and examples/whisper, with plain right answers."""

import json

import numpy as np
import onnx
from onnx import numpy_helper
from tokenizers import Tokenizer, decoders
from tokenizers.models import WordLevel

from examples.ocr.prepare import write
from tests.support.models import graph


def with_weights(text, **arrays):
    model = graph(text)
    for name, array in arrays.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    return model


def write_ocr_models(folder):
    """A line is a bar of red, green and blue letters, and is upright if its underline is below.

    The classifier sees that only in a line with red. The recognizer is sure only of upright lines.
    """
    detector = graph("""g (float[N, 3, H, W] x) => (float[N, 1, H, W] y) <float steep = {-20}> {
        darkest = ReduceMin <axes = [1]> (x)
        ink = Mul (darkest, steep)
        y = Sigmoid (ink)
    }""")
    upper_half = np.repeat(np.float32([1, -1]), 24) / 24
    classifier = with_weights(
        """g (float[N, 3, H, W] x) => (float[N, 2] y) {
            rows = ReduceMean <axes = [3], keepdims = 0> (x)
            upright = MatMul (rows, upper_half)
            logits = MatMul (upright, by_red)
            y = Softmax (logits)
        }""",
        upper_half=upper_half,
        by_red=np.float32([[0, 0], [0, 0], [100, -100]]),
    )
    # From blue, green and red to no character, R, G, B and a space.
    letters = np.float32([[0, -1, -1, 2, 0], [0, -1, 2, -1, 0], [0, 2, -1, -1, 0]])
    recognizer = with_weights(
        """g (float[N, 3, 48, W] x) => (float[N, T, 5] y)
        <float least = {0}, float most = {60}, int64[1] last = {2}> {
            rows = ReduceMean <axes = [1, 3], keepdims = 0> (x)
            upright = MatMul (rows, upper_half)
            clipped = Clip (upright, least, most)
            sureness = Unsqueeze (clipped, last)
            pooled = AveragePool <kernel_shape = [48, 8], strides = [48, 8]> (x)
            columns = Squeeze (pooled, last)
            steps = Transpose <perm = [0, 2, 1]> (columns)
            colours = MatMul (steps, letters)
            votes = Add (colours, blank)
            logits = Mul (votes, sureness)
            y = Softmax (logits)
        }""",
        upper_half=10_000 * upper_half[:, None],
        letters=letters,
        blank=np.float32([0.15, 0, 0, 0, 0]),
    )
    onnx.helper.set_model_props(recognizer, {"character": "R\nG\nB"})
    write({"detector": detector, "classifier": classifier, "recognizer": recognizer}, folder)


WORDS = [" low", " high", " tief", " hoch", " suppressed"]
SUPPRESSED, END, START, ENGLISH, GERMAN, TRANSCRIBE, NO_TIMES, TIME_ZERO = range(4, 12)
TOKENS, POSITIONS = TIME_ZERO + 1501, 24


def write_whisper_models(folder):
    """Each five seconds of a tone are a word, low or high, and silence ends the text.

    With times, each word is a phrase, and a window's last one is cut off.
    """
    encoder = with_weights(
        """g (float[batch, 80, 3000] features) => (float[batch, 6, 3] audio) {
            slots = AveragePool <kernel_shape = [500], strides = [500]> (features)
            rows = Transpose <perm = [0, 2, 1]> (slots)
            bands = MaxPool <kernel_shape = [40], strides = [40]> (rows)
            audio = Pad (bands, one_more, silence)
        }""",
        one_more=[0, 0, 0, 0, 0, 1],
        silence=np.float32(1),
    )
    # By position, first with times and then without: the token that follows, or the slot to say.
    script = np.zeros((2 * POSITIONS, TOKENS), np.float32)
    slots = np.zeros((2 * POSITIONS, 1, 6), np.float32)
    script[:, [END, SUPPRESSED]] = 20, 1000
    script[0, ENGLISH] = 100
    for slot in range(6):
        slots[[3 + 3 * slot, POSITIONS + 3 + slot], 0, slot] = 1
        script[[1 + 3 * slot, 2 + 3 * slot], TIME_ZERO + 250 * slot] = 100
    script[:, 2:4] = -1
    spelling = np.zeros((3, TOKENS), np.float32)
    spelling[[0, 1, 0, 1, 2], [0, 1, 2, 3, END]] = 100
    # The cache keeps two things: where the script begins, and whether German was asked for.
    remembered = np.zeros((TOKENS, 2), np.float32)
    remembered[[NO_TIMES, GERMAN], [0, 1]] = POSITIONS, 2
    favoured = np.zeros((2, TOKENS), np.float32)
    favoured[1, 2:4] = 1
    decoder = with_weights(
        f"""g (int64[batch] token, int64[batch] position, float[batch, 6, 3] audio,
            float[batch, 2] cache) => (float[batch, {TOKENS}] logits, float[batch, 2] next_cache)
        <int64 first = {{0}}, int64[1] middle = {{1}}, float length = {{{POSITIONS}}}> {{
            news = Gather (remembered, token)
            next_cache = Add (cache, news)
            kept = Gather <axis = 1> (next_cache, first)
            is_untimed = GreaterOrEqual (kept, length)
            later = Add (position, untimed)
            line = Where (is_untimed, later, position)
            slot = Gather (slots, line)
            heard = MatMul (slot, audio)
            spelled = MatMul (heard, spelling)
            words = Squeeze (spelled, middle)
            scripted = Gather (script, line)
            language = MatMul (next_cache, favoured)
            logits = Sum (words, scripted, language)
        }}""",
        untimed=POSITIONS,
        script=script,
        slots=slots,
        spelling=spelling,
        remembered=remembered,
        favoured=favoured,
    )
    onnx.save(encoder, folder / "encoder.onnx")
    onnx.save(decoder, folder / "decoder.onnx")

    tokenizer = Tokenizer(WordLevel({word: token for token, word in enumerate(WORDS)}, WORDS[0]))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "lang_to_id": {"<|de|>": GERMAN, "<|en|>": ENGLISH},
        "task_to_id": {"transcribe": TRANSCRIBE},
        "decoder_start_token_id": START,
        "eos_token_id": END,
        "no_timestamps_token_id": NO_TIMES,
        "suppress_tokens": [SUPPRESSED],
        "begin_suppress_tokens": [],
        "max_initial_timestamp_index": 50,
        "max_length": POSITIONS,
    }
    (folder / "generation_config.json").write_text(json.dumps(config))
    # The bands part at 1,600 Hz.
    mel_filters = np.eye(201, 80, dtype=np.float32)
    np.savez(folder / "constants.npz", mel_filters=mel_filters, cache_shape=[2])
