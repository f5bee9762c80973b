"""Reads a text model's task, tokenizer, pooling and length from its library's files."""

import json
from collections.abc import Iterator

from enginesmith.options.parsing import parse_options
from enginesmith.tasks.published import UNSTATED, Choice, PublishedModel, architecture, unservable
from enginesmith.tasks.text.options import TEXT_TASKS
from enginesmith.tasks.text.spec import SENTENCE_OUTPUT
from enginesmith.tasks.text.tokenizer import HOW_TO_SAVE

# A default profile reaches this far, unless the model's table of positions ends sooner.
SURE_LENGTH = 512

_POOLINGS = {"mean_tokens": "mean", "cls_token": "cls", "lasttoken": "last"}
_STATES = {"last_hidden_state", "token_embeddings", SENTENCE_OUTPUT}
_TOKEN_INPUTS = {"input_ids", "attention_mask", "token_type_ids", "position_ids"}
# A tokenizer that knows no limit states 10 ** 30.
_NO_LENGTH = 10**9


def task_of(model: PublishedModel) -> str | None:
    if not model.inputs.keys() <= _TOKEN_INPUTS:
        return None
    if model.outputs & _STATES and "logits" not in model.outputs:
        return "embed"
    if architecture(model.config).endswith("ForSequenceClassification"):
        classes = len(model.config.get("id2label") or ()) or model.config.get("num_labels")
        return "rerank" if classes == 1 else "classify"
    return None


def choices(model: PublishedModel, task: str | None) -> Iterator[Choice]:
    if task not in TEXT_TASKS:
        return
    yield from _tokenizer(model)
    yield from _length(model)
    yield from _left_to_clients(model, task)
    if task == "embed":
        yield from _pooling(model)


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


def _length(model: PublishedModel) -> Iterator[Choice]:
    path, config = model.read("sentence_bert_config.json")
    if not (length := config.get("max_seq_length")):
        path, config = model.read("tokenizer_config.json")
        length = config.get("model_max_length")
    taken = _longest_taken(model)
    is_real = length and length < _NO_LENGTH
    length = length and min(length, model.config.get("max_position_embeddings") or length)
    if length and length <= (taken or SURE_LENGTH):
        yield Choice.of("max_length", int(length), path)
        return
    shown = "the longest that the profile takes"
    if is_real and not taken and (axis := _length_axis(model)):
        shown += f". For the model's {length}, add --dims {axis}=1:128:{length}"
    yield Choice("max_length", None, shown, "the default")


def _left_to_clients(model: PublishedModel, task: str) -> Iterator[Choice]:
    """Reports what the model's own library does, and the service does not."""
    path, config = model.read("config_sentence_transformers.json")
    if prompt := (config.get("prompts") or {}).get(config.get("default_prompt_name")):
        yield Choice("prompt", None, f"none: put {prompt!r} before each text", str(path))
    is_multiple = model.config.get("problem_type") == "multi_label_classification"
    if task == "classify" and is_multiple:
        shown = "a softmax. For several labels to a text, take the sigmoid of raw scores"
        yield Choice("scores", None, shown, str(model.config_path))


def _ids(model: PublishedModel) -> str:
    return "input_ids" if "input_ids" in model.inputs else next(iter(model.inputs))


def _length_axis(model: PublishedModel) -> int | str:
    """Returns the size of the axis of tokens, or its name if it is free."""
    return (model.inputs[_ids(model)] or [""])[-1]


def _longest_taken(model: PublishedModel) -> int | None:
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


def _pooling(model: PublishedModel) -> Iterator[Choice]:
    path, modules = model.read("modules.json")
    folders = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
    if path and "normalize" not in model.stated:
        yield Choice.of("normalize", str("Normalize" in folders).lower(), path)
    if "pooling" in model.stated:
        return
    if SENTENCE_OUTPUT in model.outputs:
        yield Choice("pooling", None, f"the graph's own {SENTENCE_OUTPUT}", model.graph)
        return
    if others := sorted(folders.keys() - {"Transformer", "Pooling", "Normalize"}):
        raise unservable(
            f"{path} lists the module {others[0]}, which {model.graph} lacks, so its vectors "
            f"would be wrong. {model.files.export()}"
        )
    path, config = model.read(f"{folders.get('Pooling', '1_Pooling')}/config.json")
    # Older releases of sentence-transformers have a switch for each mode.
    modes = config.get("pooling_mode") or [
        key.removeprefix("pooling_mode_")
        for key, is_on in config.items()
        if key.startswith("pooling_mode_") and is_on
    ]
    mode = modes if isinstance(modes, str) else " and ".join(modes)
    if not mode:
        yield Choice("pooling", None, "mean", f"{UNSTATED}: see the model's card")
    elif (pooling := _POOLINGS.get(mode, mode)) in _POOLINGS.values():
        yield Choice.of("pooling", pooling, path)
    else:
        problem = f"{path} pools by {mode}, which the graph must then do itself."
        raise unservable(f"{problem} {model.files.export()}")
