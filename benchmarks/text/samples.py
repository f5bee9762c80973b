"""The models, and texts for them."""

import random

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
EMBEDDER_ONNX = "Xenova/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

PLAIN = [
    "The ferry leaves the harbour at seven.",
    "Rain is expected in the north, with strong winds along the coast by evening.",
    "Let the dough rise for about an hour, until it has doubled, and then bake it at 220 degrees.",
    "Invoice 4821 is overdue.",
    "The committee met on Tuesday and agreed to repair the old bridge rather than replace it.",
    "A cat slept on the warm bonnet of a parked car.",
    "Our train was late, so we missed the first act and waited in the lobby until the interval.",
    "What a warm, funny and generous film!",
    "Two hours of my life that I will never get back.",
    "Reset the router, wait a minute, and try the old password first.",
    "Sourdough needs a longer rest than bread made with yeast.",
    "Thanks, that fixed it.",
]
UNUSUAL = [
    "",
    " \t\r\n",
    "🐈 🥖 👩‍👩‍👧",
    "Où est la boulangerie, s'il vous plaît ?",
    "猫は暖かい車の上で寝ていた。",
    "\ufeffA NUL \0 and a zero\u200bwidth space",
    "[CLS] special tokens [SEP] in the text [MASK]",
    "x" * 5000,
    " ".join(PLAIN * 2),
    " ".join(PLAIN * 60),
]
TEXTS = PLAIN + UNUSUAL
QUERIES = ["How long should bread rest?", "when does the boat go", "🐈", " ".join(PLAIN * 4)]


def mixed(count):
    """Most are one sentence, and some are up to eight. No two are alike, so no cache can help."""
    chooser = random.Random(0)
    sizes = chooser.choices((1, 2, 4, 8), (60, 25, 10, 5), k=count)
    return [f"{n}. {' '.join(chooser.sample(PLAIN, size))}" for n, size in enumerate(sizes)]
