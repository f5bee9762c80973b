"""Runs the models of sentence-transformers whole, with their pooling and dense layers."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import sentence_transformers
import torch

from enginesmith.tasks.exporting import (
    Checkpoint,
    Example,
    Graph,
    LibraryModel,
    Tensor,
    example,
    scores_output,
    unexportable,
)
from enginesmith.tasks.published import PublishedModel
from enginesmith.tasks.text.library import (
    TOKEN_AXES,
    TOKEN_OPTIONS,
    VECTOR_OPTIONS,
    asked_length,
    save_tokenizer,
)
from enginesmith.tasks.text.spec import EMBEDDING, SENTENCE_OUTPUT, TEXT_INPUT
from enginesmith.tasks.text.varied import TEXTS, varied_texts


def load_modules(checkpoint: Checkpoint) -> LibraryModel:
    path = checkpoint.folder / "config_sentence_transformers.json"
    settings = json.loads(path.read_bytes()) if path.exists() else {}
    kind = settings.get("model_type", "SentenceTransformer")
    if kind not in ("SentenceTransformer", "CrossEncoder"):
        raise unexportable(f"It is a {kind}. Tasks serve one dense vector or score for a text.")
    first = checkpoint.modules[0]["type"].rpartition(".")[2]
    if first != "Transformer" and not checkpoint.trusts_code:
        raise unexportable(f"Its first module is a {first}, and only a Transformer is exported.")
    model = getattr(sentence_transformers, kind)(
        str(checkpoint.folder),
        device="cpu",
        trust_remote_code=checkpoint.trusts_code,
        model_kwargs=checkpoint.model_options,
    ).eval()
    # sentence-transformers does not tell of missing weights.
    checkpoint.load_model(type(model.transformers_model), checkpoint.modules[0]["path"])
    if "message" in model.modalities:
        raise unexportable("It wraps each text in a chat template, which serving does not apply.")
    return _CrossEncoder(model) if kind == "CrossEncoder" else _SentenceEncoder(model)


class _Modules(LibraryModel):
    library = "sentence-transformers"

    def __init__(self, model: Any) -> None:
        self.model, self.length = model, model.max_seq_length
        model.transformers_model.config.use_cache = False

    def save_settings(self, folder: Path) -> None:
        save_tokenizer(self.model.tokenizer, folder)

    def graph_of(self, modules: list[Any], texts: list[Any], outputs: dict[str, str]) -> Graph:
        """Describes the graph of these modules.

        `outputs` has the graph's name for each feature that it gives.
        """

        def run(features: dict[str, Tensor]) -> list[Tensor]:
            for module in modules:
                features = module(features)
            return [features[name] for name in outputs]

        features = self.model.preprocess(texts)
        inputs = {name: value for name, value in features.items() if torch.is_tensor(value)}
        return Graph(self.model, run, inputs, list(outputs.values()), TOKEN_AXES)

    def varied(self, model: PublishedModel, are_pairs: bool) -> list[list[Any]]:
        """Cuts texts as the upload asks from now on, and returns some."""
        self.model.max_seq_length = asked_length(model, self.length)
        return varied_texts(are_pairs, with_empty=bool(self.model.tokenizer("")["input_ids"]))


class _SentenceEncoder(_Modules):
    task = "embed"
    overridden_by = (*TOKEN_OPTIONS, *VECTOR_OPTIONS, "pooling")

    def graph(self) -> Graph:
        modules = list(self.model)
        # The option `normalize` does this, so that a request can still turn it off.
        if type(modules[-1]).__name__ == "Normalize":
            modules.pop()
        outputs = {name: name for name in ("token_embeddings", SENTENCE_OUTPUT)}
        return self.graph_of(modules, list(TEXTS[:3]), outputs)

    def examples(self, model: PublishedModel, options: Mapping[str, str]) -> Iterator[Example]:
        asked: dict[str, Any] = {}
        if "normalize" in model.stated:  # Only unit vectors are the same either way.
            asked["normalize"] = True
        requests = [(texts, asked) for texts in self.varied(model, are_pairs=False)]
        named = (name for name, prompt in self.model.prompts.items() if prompt)
        requests += [(list(TEXTS[:2]), asked | {"prompt_name": name}) for name in named]
        for texts, parameters in requests:
            vectors = self.model.encode(
                texts,
                prompt_name=parameters.get("prompt_name"),
                normalize_embeddings=bool(asked),
                batch_size=1,
            )
            yield example({TEXT_INPUT: texts}, EMBEDDING, vectors, **parameters)


class _CrossEncoder(_Modules):
    overridden_by = TOKEN_OPTIONS

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.task = "rerank" if model.num_labels == 1 else "classify"

    def graph(self) -> Graph:
        pairs = [(TEXTS[1], text) for text in TEXTS[:3]]
        return self.graph_of(list(self.model), pairs, {"scores": "logits"})

    def examples(self, model: PublishedModel, options: Mapping[str, str]) -> Iterator[Example]:
        for pairs in self.varied(model, are_pairs=True):
            logits = self.model.predict(pairs, activation_fn=torch.nn.Identity(), batch_size=1)
            yield example({TEXT_INPUT: pairs}, scores_output(model), logits.reshape(len(pairs), -1))
