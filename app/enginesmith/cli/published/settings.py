"""Reads a model's task, tokenizer, pooling, length, labels and picture settings from its files."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from onnx import ModelProto

from enginesmith.cli.exits import mistake
from enginesmith.cli.flags import BuildFlags
from enginesmith.cli.published.files import SURE_LENGTH, Files, architecture
from enginesmith.doctor.graph.file_kinds import check_kind
from enginesmith.doctor.graph.model_file import external_files, read_model
from enginesmith.doctor.refusal import Refusal
from enginesmith.options.parsing import parse_options
from enginesmith.tasks.pictures.published import from_preprocessor, from_timm
from enginesmith.tasks.text.spec import SENTENCE_OUTPUT, TEXT_TASKS
from enginesmith.tasks.text.tokenizer import HOW_TO_SAVE

_POOLINGS = {"mean_tokens": "mean", "cls_token": "cls", "lasttoken": "last"}
_STATES = {"last_hidden_state", "token_embeddings", SENTENCE_OUTPUT}
_TOKEN_INPUTS = {"input_ids", "attention_mask", "token_type_ids", "position_ids"}
# Their shapes are alike, and only the first three have a class for "no object".
_BOXES = dict.fromkeys(("Detr", "TableTransformer", "Yolos"), "detr") | dict.fromkeys(
    ("ConditionalDetr", "DabDetr", "DeformableDetr", "Deta", "DFine", "RTDetr", "RTDetrV2"),
    "detr_sigmoid",
)
# A tokenizer that knows no limit states 10 ** 30.
_NO_LENGTH = 10**9
_DEFAULT = "the default, as no file states it"


@dataclass(frozen=True)
class Choice:
    # Or what a remark is about, where no flag serves.
    flag: str
    # For the flag. None leaves it to the service.
    value: Any
    shown: str
    origin: str


def _chosen(flag: str, value: object, origin: str | None) -> Choice:
    return Choice(flag, str(value), str(value), origin or "the graph")


def read_settings(
    files: Files, onnx: str, stated: BuildFlags, folder: Path
) -> tuple[Path, list[Choice]]:
    """The graph's file, and choices for the flags that are not `stated`."""
    graph = files.graph(onnx)
    path = files.fetch(graph)
    try:
        check_kind(path)
        model = read_model(path, ModelProto)
        weights = [str(PurePosixPath(graph).parent / name) for name in external_files(model)]
    except Refusal as refused:
        raise mistake(f"{graph}: {refused}") from None
    for weight in set(weights) & set(files.paths):
        files.fetch(weight)
    with files.usual_form(f"Upload {path} itself, and state them as flags."):
        found = list(_Reader(files, graph, model, stated).choices(folder))
    chosen = [choice for choice in found if not getattr(stated, choice.flag, None)]
    return path, [Choice("onnx", None, graph, files.location), *chosen]


class _Reader:
    def __init__(self, files: Files, graph: str, model: ModelProto, stated: BuildFlags) -> None:
        self._files, self._graph, self._stated = files, graph, stated
        weights = {tensor.name for tensor in model.graph.initializer}
        # A free size is its name.
        self._inputs = {
            value.name: [dim.dim_value or dim.dim_param for dim in value.type.tensor_type.shape.dim]
            for value in model.graph.input
            if value.name not in weights
        }
        self._outputs = {value.name for value in model.graph.output}
        self._config_path, self._config = self._read("config.json")

    def choices(self, folder: Path) -> Iterator[Choice]:
        task = self._stated.task.strip().lower() or self._task()
        if task:
            yield _chosen("task", task, self._config_path)
        if task in TEXT_TASKS:
            yield from self._tokenizer(folder / "tokenizer.json")
            yield from self._length()
            yield from self._left_to_clients(task)
        elif pictures := self._pictures():
            yield pictures
        elif not task:
            yield Choice("task", None, "none: requests send tensors", _DEFAULT)
        boxes = _BOXES.get(architecture(self._config).removesuffix("ForObjectDetection"))
        if task == "detect" and boxes and {"logits", "pred_boxes"} <= self._outputs:
            yield _chosen("boxes", boxes, self._config_path)
        if task == "embed":
            yield from self._pooling()
        elif task == "detect" or "logits" in self._outputs or "pretrained_cfg" in self._config:
            yield from self._labels(folder / "labels.txt")

    def _read(self, name: str) -> tuple[str | None, Any]:
        path = self._files.beside(self._graph, name)
        return path, self._files.document(path)

    def _task(self) -> str | None:
        kind = architecture(self._config)
        if kind.endswith("ForObjectDetection"):
            return "detect"
        if not self._inputs.keys() <= _TOKEN_INPUTS:
            return None
        if self._outputs & _STATES and "logits" not in self._outputs:
            return "embed"
        if kind.endswith("ForSequenceClassification"):
            classes = len(self._config.get("id2label") or ()) or self._config.get("num_labels")
            return "rerank" if classes == 1 else "classify"
        return None

    def _tokenizer(self, copy: Path) -> Iterator[Choice]:
        if self._stated.tokenizer:
            return
        if not (path := self._files.beside(self._graph, "tokenizer.json")):
            raise mistake(f"{self._files.location} has no tokenizer.json. {HOW_TO_SAVE}")
        origin, config = self._read("sentence_bert_config.json")
        if not config.get("do_lower_case"):
            yield Choice("tokenizer", self._files.fetch(path), path, self._files.location)
            return
        tokenizer = self._files.document(path)
        steps = [step for step in ({"type": "Lowercase"}, tokenizer.get("normalizer")) if step]
        tokenizer["normalizer"] = {"type": "Sequence", "normalizers": steps}
        copy.write_text(json.dumps(tokenizer), encoding="utf-8")
        yield Choice("tokenizer", copy, f"{path}, on text in lower case", str(origin))

    def _length(self) -> Iterator[Choice]:
        path, config = self._read("sentence_bert_config.json")
        if not (length := config.get("max_seq_length")):
            path, config = self._read("tokenizer_config.json")
            length = config.get("model_max_length")
        taken = self._longest_taken()
        is_real = length and length < _NO_LENGTH
        length = length and min(length, self._config.get("max_position_embeddings") or length)
        if length and length <= (taken or SURE_LENGTH):
            yield _chosen("max_length", int(length), path)
            return
        shown = "the longest that the profile takes"
        if is_real and not taken and (axis := self._length_axis()):
            shown += f". For the model's {length}, add --dims {axis}=1:128:{length}"
        yield Choice("max_length", None, shown, "the default")

    def _left_to_clients(self, task: str) -> Iterator[Choice]:
        """What the model's own library does, and the service does not."""
        path, config = self._read("config_sentence_transformers.json")
        if prompt := (config.get("prompts") or {}).get(config.get("default_prompt_name")):
            yield Choice("prompt", None, f"none: put {prompt!r} before each text", str(path))
        is_multiple = self._config.get("problem_type") == "multi_label_classification"
        if task == "classify" and is_multiple:
            shown = "a softmax. For several labels to a text, take the sigmoid of raw scores"
            yield Choice("scores", None, shown, str(self._config_path))

    def _ids(self) -> str:
        return "input_ids" if "input_ids" in self._inputs else next(iter(self._inputs))

    def _length_axis(self) -> int | str:
        """Its size or its name."""
        return (self._inputs[self._ids()] or [""])[-1]

    def _longest_taken(self) -> int | None:
        """By the graph, or by the profiles that were stated."""
        name, size = self._ids(), self._length_axis()
        if isinstance(size, int):
            return size
        shapes = ("profiles", "dims", "min_shapes", "opt_shapes", "max_shapes")
        options = parse_options(
            {k: v for k, v in self._stated.form_fields().items() if k in shapes}
        )
        if size in options.dims:
            return options.dims[size][-1]
        ranges = (profile[name] for profile in options.profiles.values() if name in profile)
        return max((bounds.max[-1] for bounds in ranges), default=None)

    def _pooling(self) -> Iterator[Choice]:
        path, modules = self._read("modules.json")
        folders = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
        if path and not self._stated.normalize:
            yield _chosen("normalize", str("Normalize" in folders).lower(), path)
        if self._stated.pooling:
            return
        if SENTENCE_OUTPUT in self._outputs:
            yield Choice("pooling", None, f"the graph's own {SENTENCE_OUTPUT}", self._graph)
            return
        if others := sorted(folders.keys() - {"Transformer", "Pooling", "Normalize"}):
            raise mistake(
                f"{path} lists the module {others[0]}, which {self._graph} lacks, so its vectors "
                f"would be wrong. {self._files.export()}"
            )
        path, config = self._read(f"{folders.get('Pooling', '1_Pooling')}/config.json")
        # Older releases of sentence-transformers have a switch for each mode.
        modes = config.get("pooling_mode") or [
            key.removeprefix("pooling_mode_")
            for key, is_on in config.items()
            if key.startswith("pooling_mode_") and is_on
        ]
        mode = modes if isinstance(modes, str) else " and ".join(modes)
        if not mode:
            yield Choice("pooling", None, "mean", f"{_DEFAULT}: see the model's card")
        elif (pooling := _POOLINGS.get(mode, mode)) in _POOLINGS.values():
            yield _chosen("pooling", pooling, path)
        else:
            problem = f"{path} pools by {mode}, which the graph must then do itself."
            raise mistake(f"{problem} {self._files.export()}")

    def _pictures(self) -> Choice | None:
        shapes = [shape for shape in self._inputs.values() if len(shape) == 4]
        if len(shapes) != 1 or self._stated.image:
            return None
        path, config = self._read("preprocessor_config.json")
        if config.keys() & {"image_mean", "size"}:
            settings = from_preprocessor(config)
        elif timm := self._config.get("pretrained_cfg"):
            path, settings = self._config_path, from_timm(timm)
        else:
            return None
        if all(isinstance(size, int) for size in shapes[0][2:]):  # The graph settles the size.
            for key in ("size", "short_side", "max_side", "multiple_of"):
                settings.pop(key, None)
            settings["fit"] = settings["fit"].replace("limit", "resize")
        return _chosen("image", json.dumps(settings), path)

    def _labels(self, path: Path) -> Iterator[Choice]:
        given = self._config.get("id2label") or dict(enumerate(self._config.get("label_names", ())))
        names = {int(index): " ".join(str(name).split()) for index, name in given.items()}
        if any(name != f"LABEL_{index}" for index, name in names.items()):
            labels = [names.get(index) or str(index) for index in range(max(names) + 1)]
            path.write_text("\n".join(labels), encoding="utf-8")
            shown = f"{len(labels)}: {', '.join(labels[:3])}{', ...' * (len(labels) > 3)}"
            yield Choice("labels", path, shown, str(self._config_path))
