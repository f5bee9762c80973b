"""Exports the three models, and saves the answers of sentence-transformers and transformers.

python -m benchmarks.text.references FOLDER
"""

import json
import shutil
import sys
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download
from sentence_transformers import CrossEncoder, SentenceTransformer

from benchmarks.sweeps.published.prepare.sources import Call, trace
from benchmarks.text.samples import CLASSIFIER, EMBEDDER, PLAIN, QUERIES, RERANKER, TEXTS


def export(repository, kind, output, folder):
    """Beside the repository's own settings, as an exporter leaves it."""
    settings = snapshot_download(repository, allow_patterns=["*.json"])
    shutil.copytree(settings, folder, dirs_exist_ok=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    if not (folder / "tokenizer.json").exists():
        tokenizer.save_pretrained(folder)
    example = dict(tokenizer(PLAIN[:2], padding=True, return_tensors="np"))
    module = Call(
        kind.from_pretrained(repository),
        lambda model, *tensors: model(**dict(zip(example, tensors, strict=True)))[output],
    )
    tokens = {0: "batch", 1: "sequence"}
    axes = dict.fromkeys(example, tokens) | {output: {0: "batch"} if output == "logits" else tokens}
    trace(module, folder / "model.onnx", example, axes, [output])


def answers():
    reranker = CrossEncoder(RERANKER, device="cpu", activation_fn=torch.nn.Sigmoid())
    classifier = transformers.pipeline("text-classification", CLASSIFIER, device="cpu")
    tokenizer = reranker.tokenizer
    # Alone, an empty document makes no pair in transformers. In a batch it does, as here.
    pairs = [[(query, text) for text in TEXTS] for query in QUERIES]
    return {
        "vectors": SentenceTransformer(EMBEDDER, device="cpu").encode(TEXTS).tolist(),
        "scores": [reranker.predict(some, batch_size=4).tolist() for some in pairs],
        "tokens": [
            sum(map(len, tokenizer(*map(list, zip(*some, strict=True)), truncation=True).input_ids))
            for some in pairs
        ],
        "classes": classifier(TEXTS, top_k=None, truncation=True),
    }


if __name__ == "__main__":
    root, scorer = Path(sys.argv[1]), transformers.AutoModelForSequenceClassification
    export(EMBEDDER, transformers.AutoModel, "last_hidden_state", root / "embedder")
    export(RERANKER, scorer, "logits", root / "reranker")
    export(CLASSIFIER, scorer, "logits", root / "classifier")
    (root / "answers.json").write_text(json.dumps(answers()))
