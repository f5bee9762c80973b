"""Runs text models in transformers: classifiers, rerankers, encoders and CLIP's text tower."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from enginesmith.core.options.values import parse_switch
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
from enginesmith.tasks.text.published import (
    longest_taken,
    saved_activation,
    scorer_task,
    writes_text,
)
from enginesmith.tasks.text.spec import EMBEDDING, TEXT_INPUT
from enginesmith.tasks.text.varied import TEXTS, varied_texts

TOKEN_AXES = {0: "batch", 1: "sequence"}
# With these, a user asks for other tokens or vectors than the library's.
TOKEN_OPTIONS = ("prompts", "default_prompt", "truncation_side", "pad_length")
VECTOR_OPTIONS = ("include_prompt", "truncate_dim", "text_output")
# A tokenizer that knows no limit states 10 ** 30.
_NO_LENGTH = 10**9


def load(checkpoint: Checkpoint) -> LibraryModel | None:
    kind = checkpoint.architecture
    if checkpoint.modules and not checkpoint.takes_pictures:
        from enginesmith.tasks.text.sentence_library import load_modules

        return load_modules(checkpoint)
    if checkpoint.takes_pictures:
        return None
    if checkpoint.tower:
        return _TextTower(checkpoint, transformers.AutoModel)
    if kind.endswith("TextModelWithProjection") or kind.startswith(("SiglipText", "Siglip2Text")):
        return _TextTower(checkpoint, getattr(transformers, kind))
    is_bare = kind.endswith("Model") and not kind.endswith("HeadModel")
    if is_bare and not checkpoint.task and writes_text(checkpoint.config):
        raise unexportable(
            f"No task fits {kind}, which belongs to a model that writes text. Add --task none for "
            "its encoder's states, or --task embed to pool them all the same."
        )
    if checkpoint.task == "embed" or is_bare:
        return _Encoder(checkpoint)
    return _Scorer(checkpoint) if kind.endswith("ForSequenceClassification") else None


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    """Writes the tokenizer.json that the library uses, which many repositories do not hold."""
    # transformers makes up such a tokenizer for a folder that has none.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise unexportable("It has no tokenizer. Save that there too: tokenizer.save_pretrained.")
    tokenizer.save_pretrained(folder)


def asked_length(model: PublishedModel, own: int | None) -> int | None:
    """Returns where the library must cut a text: at its own length, unless the user says less."""
    if stated := model.stated.get("max_length"):
        return int(stated)
    return min(filter(None, (own, longest_taken(model))), default=None)


class TransformersText(LibraryModel):
    """A model of transformers, with its tokenizer."""

    overridden_by: tuple[str, ...] = TOKEN_OPTIONS
    output = "logits"
    # True pads a batch to its longest text.
    padding: bool | str = True

    def __init__(self, checkpoint: Checkpoint, kind: Any) -> None:
        self.tokenizer = checkpoint.load(transformers.AutoTokenizer)
        self.model, _ = checkpoint.load_model(kind)
        config = self.model.config.get_text_config()
        positions = getattr(config, "max_position_embeddings", None) or 0
        # RoBERTa's positions start after the pad id.
        pad = getattr(getattr(self.model.base_model, "embeddings", None), "padding_idx", None)
        if (usable := positions - (0 if pad is None else pad + 1)) > 0:
            self.tokenizer.model_max_length = min(self.tokenizer.model_max_length, usable)
        length = self.tokenizer.model_max_length
        self.length: int | None = length if length < _NO_LENGTH else None
        if self.tokenizer.pad_token is None:  # As with GPT-2.
            self.tokenizer.pad_token = self.tokenizer.eos_token
        if getattr(config, "pad_token_id", 0) is None:
            config.pad_token_id = self.tokenizer.pad_token_id
        config.use_cache = False

    def run(self, tokens: dict[str, Tensor]) -> Tensor:
        return self.model(**tokens)[self.output]

    def tokenize(self, texts: list[Any], length: int | None) -> dict[str, Tensor]:
        cut = {"truncation": bool(length), "max_length": length}
        return dict(self.tokenizer(texts, padding=self.padding, return_tensors="pt", **cut))

    def graph(self) -> Graph:
        inputs = self.tokenize(list(TEXTS[:3]), self.length)
        axes = TOKEN_AXES if self.padding is True else {0: "batch"}
        return Graph(self.model, lambda tokens: [self.run(tokens)], inputs, [self.output], axes)

    def save_settings(self, folder: Path) -> None:
        save_tokenizer(self.tokenizer, folder)

    def each_alone(self, texts: list[Any], model: PublishedModel) -> Iterator[Tensor]:
        """Runs one text at a time, so that no padding can touch its answer."""
        length = asked_length(model, self.length)
        return (self.run(self.tokenize([text], length))[0] for text in texts)

    def varied(self, are_pairs: bool = False) -> list[list[Any]]:
        return varied_texts(are_pairs, with_empty=bool(self.tokenizer("")["input_ids"]))


class _Scorer(TransformersText):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint, transformers.AutoModelForSequenceClassification)
        usual = scorer_task(checkpoint.config, bool(saved_activation(checkpoint.config)))
        self.task = checkpoint.task if checkpoint.task in ("rerank", "classify") else usual

    def examples(self, model: PublishedModel, options: Mapping[str, str]) -> Iterator[Example]:
        for texts in self.varied(are_pairs=self.task == "rerank"):
            items = [text if isinstance(text, str) else tuple(text) for text in texts]
            logits = torch.stack(list(self.each_alone(items, model)))
            yield example({TEXT_INPUT: texts}, scores_output(model), logits)


class _Embedder(TransformersText):
    task = "embed"
    overridden_by: tuple[str, ...] = (*TOKEN_OPTIONS, *VECTOR_OPTIONS)

    def vector(self, output: Tensor, options: Mapping[str, str]) -> Tensor:
        return output

    def examples(self, model: PublishedModel, options: Mapping[str, str]) -> Iterator[Example]:
        is_unit = parse_switch("normalize", options.get("normalize", True))
        for texts in self.varied():
            rows = torch.stack([self.vector(one, options) for one in self.each_alone(texts, model)])
            rows = torch.nn.functional.normalize(rows) if is_unit else rows
            yield example({TEXT_INPUT: texts}, EMBEDDING, rows)


class _Encoder(_Embedder):
    """Gives a state for each token. No file says how to pool those, so the upload's option does."""

    output = "last_hidden_state"

    def __init__(self, checkpoint: Checkpoint) -> None:
        has_decoder = checkpoint.config.get("is_encoder_decoder")
        is_encoder = has_decoder or checkpoint.architecture.endswith("EncoderModel")
        kind = transformers.AutoModelForTextEncoding if is_encoder else transformers.AutoModel
        super().__init__(checkpoint, kind)

    def vector(self, output: Tensor, options: Mapping[str, str]) -> Tensor:
        pooling = options.get("pooling", "").strip().lower()
        return {"cls": output[0], "last": output[-1]}.get(pooling, output.mean(0))


class _TextTower(_Embedder):
    """Gives the vectors that a model such as CLIP compares with those of pictures."""

    output = "text_embeds"
    overridden_by = (*_Embedder.overridden_by, "pooling")

    def __init__(self, checkpoint: Checkpoint, kind: Any) -> None:
        super().__init__(checkpoint, kind)
        # SigLIP was trained on padded texts, and pools the last place.
        if self.model.config.model_type.startswith("siglip"):
            self.padding = "max_length"

    def run(self, tokens: dict[str, Tensor]) -> Tensor:
        outputs = getattr(self.model, "get_text_features", self.model)(**tokens)
        return outputs[self.output if self.output in outputs else "pooler_output"]
