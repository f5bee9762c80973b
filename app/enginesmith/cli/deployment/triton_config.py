"""What a config.pbtxt means for an upload, and what of it is not carried over."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
from onnx import ModelProto

from enginesmith.core.tensors import FREE
from enginesmith.doctor.graph.model_file import read_model
from enginesmith.doctor.profiles.space import CORNERS, Span

_PRECISIONS = {"FP32": "model", "FP16": "fp16"}
_SHAPES = {f"trt_profile_{end}_shapes": f"{end}_shapes" for end in CORNERS}
_USUAL_BATCH = 8
# By the config's field: what to know or do in its place.
_NOT_CARRIED = {
    "instance_group": "one engine keeps a device busy; for more, set the model's replicas",
    "model_warmup": "engines are warmed by themselves",
    "response_cache": "there is no cache of answers",
    "parameters": "they belong to Triton's backend",
    "batch_input": "there are no ragged batches; lengths are padded where that is proved harmless",
    "batch_output": "there are no ragged batches",
    "cc_model_filenames": "an engine is built for each kind of GPU",
    "metric_tags": "metrics have the labels model and version",
    "model_operations": "put TensorRT plugins in ENGINESMITH_PLUGIN_DIR",
    "model_repository_agents": "there are no agents",
}


@dataclass
class Translation:
    fields: dict[str, str] = field(default_factory=dict)
    files: dict[str, Path] = field(default_factory=dict)
    # Each names a setting that is not carried over, and says what to do.
    notes: list[str] = field(default_factory=list)


def translate(config: Any, folder: Path, model: Path) -> Translation:
    found = Translation()
    _read_accelerator(config, found)
    has_profile = found.fields.keys() & _SHAPES.values()
    if (config.max_batch_size or config.input) and not has_profile:
        _read_sizes(config, model, found)
    if config.input and not config.max_batch_size:
        found.fields["batching"] = "off"
        if not has_profile and any(one.dims[:1] == [FREE] for one in config.input):
            found.notes.append(
                "max_batch_size 0: a free batch takes up to 32 rows, or more if they are small; "
                "set a size, and larger requests are split"
            )
    _read_labels(config, folder, found)
    if states := {one.input_name: one.output_name for one in config.sequence_batching.state}:
        found.fields["state"] = msgspec.json.encode(states).decode()
    found.notes += other_notes(config)
    return found


def _read_labels(config: Any, folder: Path, found: Translation) -> None:
    """Takes the first file that would name the classes of no output with another file."""
    labelled = [one for one in config.output if one.label_filename]
    for one in labelled:
        rivals = [other for other in labelled if other.label_filename != one.label_filename]
        counts = [_class_count(other.dims) for other in rivals]
        ours, file = _class_count(one.dims), folder / one.label_filename
        if rivals and (FREE in (ours, *counts) or ours in counts):
            advice = "another output may have as many classes, and would get these names too"
        elif found.files.setdefault("labels", file) != file:
            advice = "a version has one labels file"
        else:
            continue
        found.notes.append(f"label_filename {one.label_filename}: {advice}")


def _class_count(dims: Sequence[int]) -> int:
    return next((size for size in reversed(dims) if size != 1), 1)


def _read_accelerator(config: Any, found: Translation) -> None:
    accelerators = config.optimization.execution_accelerators
    for one in (*accelerators.gpu_execution_accelerator, *accelerators.cpu_execution_accelerator):
        if one.name != "tensorrt":
            found.notes.append(f"the accelerator {one.name}: a GPU runs TensorRT")
            continue
        for key, value in sorted(one.parameters.items()):
            if key == "precision_mode" and value.upper() in _PRECISIONS:
                found.fields["precision"] = _PRECISIONS[value.upper()]
            elif key == "precision_mode":
                advice = "upload it with --int8 and a --sample of real inputs"
                found.notes.append(f"precision_mode {value}: {advice}")
            elif key == "max_workspace_size_bytes" and value.isdecimal():
                found.fields["workspace_mb"] = str(max(int(value) // 2**20, 1))
            elif key in _SHAPES:
                found.fields[_SHAPES[key]] = value
            else:
                found.notes.append(f"{key}: it belongs to ONNX Runtime's TensorRT provider")


def _read_sizes(config: Any, model: Path, found: Translation) -> None:
    """Reads the config's sizes by the names of the free dimensions or, where those do not tell them
    apart, by shapes."""
    graph, most = read_model(model, ModelProto).graph, config.max_batch_size
    best = min(max(config.dynamic_batching.preferred_batch_size, default=_USUAL_BATCH), most)
    weights = {tensor.name for tensor in graph.initializer}
    stated = {one.input_name: list(one.dims) for one in config.sequence_batching.state}
    for one in config.input:
        stated[one.name] = list(one.reshape.shape if one.HasField("reshape") else one.dims)
    shapes: dict[str, list[Span]] = {}
    free: set[tuple[str, Span]] = set()
    for value in (value for value in graph.input if value.name not in weights):
        dims = value.type.tensor_type.shape.dim
        if most and (not dims or dims[0].dim_value > 0):
            problem = f"the first dimension of '{value.name}' is not free; try --dynamic-batch"
            found.notes.append(f"max_batch_size: {problem}")
            return
        spans = [(1, best, most)] if most else []
        sizes = stated.get(value.name, [])
        if len(spans) + len(sizes) != len(dims):
            sizes = [FREE] * (len(dims) - len(spans))
        shapes[value.name] = spans = spans + [(size, size, size) for size in sizes]
        for axis, dim in enumerate(dims):
            if dim.dim_value > 0:
                spans[axis] = (dim.dim_value,) * 3
            else:
                free.add((dim.dim_param, spans[axis]))
    names = [name for name, _ in free]
    settled = [(name, span) for name, span in free if FREE not in span]
    named = sorted((n, span) for n, span in settled if n.isidentifier() and names.count(n) == 1)
    is_whole = not any(FREE in span for spans in shapes.values() for span in spans)
    if len(named) < len(settled) and is_whole:
        ranges = {
            name: {end: [span[place] for span in spans] for place, end in enumerate(CORNERS)}
            for name, spans in shapes.items()
            if spans
        }
        found.fields["profiles"] = msgspec.json.encode({"default": ranges}).decode()
        return
    if named:
        found.fields["dims"] = ",".join("{}={}:{}:{}".format(name, *span) for name, span in named)
    if len(named) < len(settled):
        found.notes.append(
            "max_batch_size and dims: a free size has no name of its own; state it in a profile"
        )


def other_notes(config: Any) -> Iterator[str]:
    """Yields a note for each setting that no option stands for."""
    for described, _ in config.ListFields():
        if advice := _NOT_CARRIED.get(described.name):
            yield f"{described.name}: {advice}"
    batching, sequences = config.dynamic_batching, config.sequence_batching
    if batching.max_queue_delay_microseconds:
        yield "max_queue_delay_microseconds: a batch forms while the last one runs, with no wait"
    if batching.priority_levels or batching.HasField("default_queue_policy"):
        yield "queue policies: requests state priority and timeout; see ENGINESMITH_MAX_QUEUE"
    for tensor in (*config.input, *config.output):
        if tensor.HasField("reshape"):
            yield f"reshape of '{tensor.name}': outside an ensemble, use the ONNX file's shape"
    if config.HasField("sequence_batching") and not sequences.state:
        yield "sequence_batching: it has no state, so clients must send no sequence_id"
    if sequences.control_input:
        yield "control_input: clients must send these inputs themselves"
    if any(one.data_file for state in sequences.state for one in state.initial_state):
        yield "initial_state: send it as an input of the request that starts a sequence"
    if sequences.max_sequence_idle_microseconds:
        yield "max_sequence_idle_microseconds: set ENGINESMITH_SEQUENCE_IDLE_SECONDS"
