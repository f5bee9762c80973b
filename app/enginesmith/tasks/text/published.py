"""Reads a text model's task, tokenizer, length and answers from its library's files."""

import json
from collections.abc import Iterator
from typing import Any

from enginesmith.options.parsing import parse_options
from enginesmith.tasks.published import UNSTATED, Choice, PublishedModel, architecture, unservable
from enginesmith.tasks.text.options import TEXT_TASKS
from enginesmith.tasks.text.spec import OWN_VECTORS, POOLING_MASK, SENTENCE_OUTPUT
from enginesmith.tasks.text.tokenizer import HOW_TO_SAVE

_POOLINGS = {"mean_tokens": "mean", "cls_token": "cls", "lasttoken": "last"}
_ACTIVATIONS = {"Identity": "none", "Sigmoid": "sigmoid", "Softmax": "softmax"}
_PROBLEM_TYPES = {"multi_label_classification": "sigmoid", "regression": "none"}
_STATES = {"last_hidden_state", "token_embeddings", "pooler_output", *OWN_VECTORS}
_TOKEN_INPUTS = {"input_ids", "attention_mask", "token_type_ids", "position_ids", POOLING_MASK}
# The values of `model_type` for which transformers counts positions from the pad id + 1.
_COUNTS_AFTER_PAD = {
    *("roberta", "xlm-roberta", "xlm-roberta-xl", "roberta-prelayernorm", "camembert", "mpnet"),
    *("data2vec-text", "ibert", "longformer", "luke", "xmod", "esm", "markuplm", "lilt"),
    *("altclip_text_model", "clap_text_model", "bridgetower_text_model"),
}
# A tokenizer that knows no limit states 10 ** 30.
_NO_LENGTH = 10**9
_SENTENCE_CONFIG = "config_sentence_transformers.json"


def task_of(model: PublishedModel) -> str | None:
    if not takes_tokens(model):
        return None
    if model.outputs & _STATES and "logits" not in model.outputs:
        return None if _is_half_a_model(model) else "embed"
    if architecture(model.config).endswith("ForSequenceClassification"):
        return scorer_task(model.config, _cross_encoder_activation(model)[1] is not None)
    return None


def scorer_task(config: dict[str, Any], is_cross_encoder: bool) -> str:
    """Returns the task of a sequence classifier. A regression's one score may be of one text."""
    classes = len(config.get("id2label") or ()) or config.get("num_labels")
    is_regression = config.get("problem_type") == "regression"
    return "rerank" if classes == 1 and (is_cross_encoder or not is_regression) else "classify"


def writes_text(config: dict[str, Any]) -> bool:
    """Tells whether it is a model that writes text, such as T5, or the encoder of one."""
    kinds = ("EncoderModel", "ForConditionalGeneration")
    return bool(config.get("is_encoder_decoder")) or architecture(config).endswith(kinds)


def saved_activation(config: dict[str, Any]) -> str | None:
    """Returns the activation that older cross-encoders saved in their config.json."""
    name = (config.get("sentence_transformers") or {}).get("activation_fn")
    return name or config.get("sbert_ce_default_activation_function")


def choices(model: PublishedModel, task: str | None) -> Iterator[Choice]:
    if task is None and takes_tokens(model):
        yield _no_task(model)
    if task not in TEXT_TASKS:
        return
    if task != "embed" and architecture(model.config).endswith("ForTokenClassification"):
        raise unservable(
            f"{model.config_path} says that the model labels single tokens, so with task={task} "
            "its scores would mean nothing. Use --task entities."
        )
    yield from row_choices(model)
    yield from _prompts(model)
    path, config = model.read("tokenizer_config.json")
    if config.get("truncation_side") == "left":
        yield Choice.of("truncation_side", "left", path)
    yield from _vectors(model) if task == "embed" else _activation(model)


def takes_tokens(model: PublishedModel) -> bool:
    names = {name for name in model.inputs if not name.startswith("past_key_values.")}
    return names <= _TOKEN_INPUTS


def row_choices(model: PublishedModel) -> Iterator[Choice]:
    """Reads how a text becomes a row of tokens."""
    yield from _tokenizer(model)
    config, first = _text_config(model), 0
    if config.get("model_type") in _COUNTS_AFTER_PAD:
        first = _pad_token_id(config, default=1) + 1
        if "position_ids" in model.inputs:
            yield Choice.of("first_position", first, model.config_path)
    positions = config.get("max_position_embeddings")
    if str(config.get("model_type")).startswith("siglip"):
        # Its library pads each text to the whole table, and leaves defaults out of the file.
        positions = positions or 64
        yield Choice.of("pad_length", positions, model.config_path)
    yield from _length(model, positions and positions - first)
    yield from _pad_id(model)


def _text_config(model: PublishedModel) -> dict[str, Any]:
    """Returns the settings of the text half, where a model has two."""
    return dict(model.config | (model.config.get("text_config") or {}))


def _is_half_a_model(model: PublishedModel) -> bool:
    """Tells whether it is the encoder of a model that writes text, and was not made to embed."""
    return writes_text(model.config) and not (
        model.read("modules.json")[0] or model.outputs & {*OWN_VECTORS}
    )


def _no_task(model: PublishedModel) -> Choice:
    shown = f"none fits {architecture(model.config) or 'this model'}, so requests send tensors"
    if model.outputs & _STATES:
        shown += ". To pool its states all the same, add --task embed"
    return Choice("task", None, shown, model.config_path or "the graph")


def _tokenizer(model: PublishedModel) -> Iterator[Choice]:
    if "tokenizer" in model.stated:
        return
    if not (path := model.files.beside(model.graph, "tokenizer.json")):
        raise unservable(f"{model.files.location} has no tokenizer.json. {HOW_TO_SAVE}")
    origin, config = model.read("sentence_bert_config.json")
    if not config.get("do_lower_case"):
        yield Choice("tokenizer", model.files.fetch(path), path, model.files.location)
        return
    tokenizer = model.files.document(path)
    steps = [step for step in ({"type": "Lowercase"}, tokenizer.get("normalizer")) if step]
    tokenizer["normalizer"] = {"type": "Sequence", "normalizers": steps}
    copy = model.scratch / "tokenizer.json"
    copy.write_text(json.dumps(tokenizer), encoding="utf-8")
    yield Choice("tokenizer", copy, f"{path}, on text in lower case", str(origin))


def _pad_token_id(config: dict[str, Any], default: int) -> int:
    stated = config.get("pad_token_id")
    return stated if isinstance(stated, int) else default


def _pad_id(model: PublishedModel) -> Iterator[Choice]:
    """Reads the id with which the library pads. CLIP's config.json names another, wrongly."""
    if "tokenizer" in model.stated:
        return
    tokenizer = model.read("tokenizer.json")[1]
    ids = {token["content"]: token["id"] for token in tokenizer.get("added_tokens") or ()}
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        path, config = model.read(name)
        token = config.get("pad_token")
        if (token := token["content"] if isinstance(token, dict) else token) in ids:
            yield Choice.of("pad_id", ids[token], path)
            return
    if not tokenizer.get("padding") and (stated := _pad_token_id(_text_config(model), -1)) >= 0:
        yield Choice.of("pad_id", stated, model.config_path)


def _length(model: PublishedModel, positions: int | None) -> Iterator[Choice]:
    path, config = model.read("sentence_bert_config.json")
    if not (length := config.get("max_seq_length")):
        path, config = model.read("tokenizer_config.json")
        length = config.get("model_max_length")
    if positions and 0 < positions < (length or _NO_LENGTH):
        path, length = model.config_path, positions
    if length and length < _NO_LENGTH and length <= (longest_taken(model) or length):
        yield Choice.of("max_length", int(length), path)
    else:
        yield Choice("max_length", None, "the longest that the profile takes", "the default")


def _prompts(model: PublishedModel) -> Iterator[Choice]:
    path, config = model.read(_SENTENCE_CONFIG)
    prompts = {name: prompt or "" for name, prompt in (config.get("prompts") or {}).items()}
    if prompts:
        value = json.dumps(prompts, ensure_ascii=False)
        yield Choice("prompts", value, ", ".join(prompts), str(path))
    if "prompts" in model.stated:
        prompts = parse_options({"task": "embed", "prompts": model.stated["prompts"]}).prompts
    if (default := config.get("default_prompt_name")) in prompts:
        yield Choice.of("default_prompt", default, path)


def _cross_encoder_activation(model: PublishedModel) -> tuple[str | None, str | None]:
    """Returns the file that names it, and its class. Each release has saved it elsewhere."""
    path, config = model.read(_SENTENCE_CONFIG)
    if name := config.get("activation_fn"):
        return path, name
    return model.config_path, saved_activation(model.config)


def _activation(model: PublishedModel) -> Iterator[Choice]:
    path, name = _cross_encoder_activation(model)
    if name is None:
        if activation := _PROBLEM_TYPES.get(model.config.get("problem_type")):
            yield Choice.of("activation", activation, model.config_path)
    elif activation := _ACTIVATIONS.get(name.rpartition(".")[2]):
        yield Choice.of("activation", activation, path)
    elif "activation" not in model.stated:
        raise unservable(
            f"{path} scores with {name}, which the service lacks. Add --activation none for the "
            "logits, or --activation sigmoid."
        )


def _ids(model: PublishedModel) -> str:
    return "input_ids" if "input_ids" in model.inputs else next(iter(model.inputs))


def _length_axis(model: PublishedModel) -> int | str:
    """Returns the size of the axis of tokens, or its name if it is free."""
    return (model.inputs[_ids(model)] or [""])[-1]


def longest_taken(model: PublishedModel) -> int | None:
    """Returns the longest text that the graph, or else the stated profiles, take."""
    name, size = _ids(model), _length_axis(model)
    if isinstance(size, int):
        return size
    shapes = ("profiles", "dims", "min_shapes", "opt_shapes", "max_shapes")
    options = parse_options({k: v for k, v in model.stated.items() if k in shapes})
    if size in options.dims:
        return options.dims[size][-1]
    ranges = (profile[name] for profile in options.profiles.values() if name in profile)
    return max((bounds.max[-1] for bounds in ranges), default=None)


def _vectors(model: PublishedModel) -> Iterator[Choice]:
    path, modules = model.read("modules.json")
    folders = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
    if path:
        ends_in_unit = any(last["type"].endswith(".Normalize") for last in modules[-1:])
        yield Choice.of("normalize", str(ends_in_unit).lower(), path)
    others = sorted(folders.keys() - {"Transformer", "Pooling", "Normalize"})
    if others and SENTENCE_OUTPUT not in model.outputs and "text_output" not in model.stated:
        raise unservable(
            f"{path} lists the module {others[0]}, which {model.graph} lacks, so its vectors "
            f"would be wrong. {model.files.export()}"
        )
    origin, config = model.read(_SENTENCE_CONFIG)
    if width := config.get("truncate_dim"):
        yield Choice.of("truncate_dim", width, origin)
    origin, pooling = model.read(f"{folders.get('Pooling', '1_Pooling')}/config.json")
    has_prompts = any((config.get("prompts") or {}).values()) or "prompts" in model.stated
    if has_prompts and pooling.get("include_prompt") is False:
        yield Choice.of("include_prompt", "false", origin)
    if not model.stated.keys() & {"pooling", "text_output"}:
        yield _pooling(model, origin, pooling)


def _pooling(model: PublishedModel, path: str | None, config: dict[str, Any]) -> Choice:
    if own := next((name for name in OWN_VECTORS if name in model.outputs), None):
        return Choice("pooling", None, f"the graph's own {own}", model.graph)
    # Older releases of sentence-transformers have a switch for each mode.
    modes = config.get("pooling_mode") or [
        key.removeprefix("pooling_mode_")
        for key, is_on in config.items()
        if key.startswith("pooling_mode_") and is_on
    ]
    mode = modes if isinstance(modes, str) else " and ".join(modes)
    if not mode:
        shown = "the graph's own, or else the mean"
        return Choice("pooling", None, shown, f"{UNSTATED}: see the model's card")
    if (pooling := _POOLINGS.get(mode, mode)) not in _POOLINGS.values():
        problem = f"{path} pools by {mode}, which the graph must then do itself."
        raise unservable(f"{problem} {model.files.export()}")
    return Choice.of("pooling", pooling, path)
