"""Whether a graph can take a tokenizer's rows, and which of its outputs serves a text task."""

import re
from collections.abc import Mapping, Sequence

from enginesmith.core.findings import Finding
from enginesmith.core.tensors import DTYPES, Shape, TensorSpec, is_float
from enginesmith.doctor.diagnosis.boundary import output_types
from enginesmith.doctor.graph.outline import Outline, shape_of
from enginesmith.doctor.refusal import Refusal, listed, refusal
from enginesmith.tasks.text.spec import SENTENCE_OUTPUT, TextTask, TokenRole
from enginesmith.tasks.text.tokenizer import Tokenizer

# The first that matches. What matches none holds the ids.
_ROLE_NAMES: dict[TokenRole, str] = {
    "mask": "mask|attention",
    "types": "type|segment",
    "positions": "position",
}
_USUAL_OUTPUTS = ("last_hidden_state", "token_embeddings", "logits")
_EXPORT = "optimum-cli export onnx --model MODEL --task {} FOLDER"
_EXPORT_TASKS = {"embed": "feature-extraction"}
_OWN_TOKENIZER = "Upload the tokenizer.json that was published with this model."
# Tables are often rounded up by a few hundred rows.
_SPARE_ROWS, _SPARE_SHARE = 512, 0.03


def token_inputs(specs: Sequence[TensorSpec], task: TextTask) -> dict[TokenRole, str]:
    roles: dict[TokenRole, str] = {}
    foreign = []
    for spec in sorted(specs, key=lambda spec: spec.name != "input_ids"):
        named = (role for role, words in _ROLE_NAMES.items() if re.search(words, spec.name, re.I))
        role: TokenRole = next(named, "ids")
        kinds = "biuf" if role == "mask" else "iu"
        is_tokens = len(spec.shape) == 2 and spec.dtype.kind in kinds
        if is_tokens and role not in roles and not (spec.optional and role == "ids"):
            roles[role] = spec.name
        elif not spec.optional:
            foreign.append(spec.name)
    if foreign or "ids" not in roles:
        needs = f"also needs {listed(foreign)}" if "ids" in roles else "has no such token ids"
        raise refusal(
            "tokenizer_mismatch",
            "A tokenizer gives input_ids, attention_mask, token_type_ids and position_ids, as "
            f"integers of [batch, tokens]. The model {needs}. Its inputs are "
            f"{listed(spec.name for spec in specs)}.",
            f"Export it with only those inputs, and no cache: {_export(task)}. Or drop tokenizer "
            "and task, and send tensors.",
            input=next(iter(foreign), None),
        )
    return roles


def check_vocabulary(
    tokenizer: Tokenizer, specs: Mapping[TokenRole, TensorSpec], task: TextTask
) -> list[Finding]:
    """Raises Refusal, or gives warnings."""
    example = tokenizer.example_pair if task == "rerank" else tokenizer.example
    highest: dict[TokenRole, int] = {
        "ids": tokenizer.highest_id,
        "types": max(example.types or [0]),
    }
    for role, value in highest.items():
        if (spec := specs.get(role)) and spec.bounds and value > spec.bounds[1]:
            message = (
                f"The tokenizer gives '{spec.name}' values up to {value}, but the model's "
                f"{'vocabulary' if role == 'ids' else 'table of types'} has "
                f"{spec.bounds[1] + 1} rows."
            )
            raise refusal("tokenizer_mismatch", message, _OWN_TOKENIZER, input=spec.name)
    ids, count = specs["ids"], highest["ids"] + 1
    rows = ids.bounds[1] + 1 if ids.bounds else count
    if rows - count <= max(_SPARE_ROWS, _SPARE_SHARE * rows):
        return []
    message = (
        f"The tokenizer has {count} tokens, and the model's vocabulary {rows}. If it is another "
        "model's, every answer will be wrong."
    )
    return [Finding("warning", "tokenizer_mismatch", message, _OWN_TOKENIZER, input=ids.name)]


def task_output(outline: Outline, task: TextTask, must_pool: bool) -> tuple[str, int]:
    """Its name and its rank."""
    shapes = _float_outputs(outline)
    ranks = {"embed": (3, 2), "rerank": (2, 1), "classify": (2, 1)}[task]
    fitting = [name for rank in ranks for name, shape in shapes.items() if len(shape) == rank]
    if task == "embed":
        fitting = [name for name in fitting if name != "logits"]
        usual = _USUAL_OUTPUTS if must_pool else (SENTENCE_OUTPUT, *_USUAL_OUTPUTS)
        needs = "hidden states of [batch, tokens, width], or vectors of [batch, width]"
    else:
        fitting = [name for name in fitting if name not in ("pooler_output", SENTENCE_OUTPUT)]
        usual, needs = _USUAL_OUTPUTS, "scores of [batch, classes]"
    if not fitting:
        has = ", ".join(f"'{name}' {list(shape)}" for name, shape in list(shapes.items())[:8])
        raise task_mismatch(task, f"needs {needs}. The model gives {has or 'no floats'}")
    name = next((name for name in usual if name in fitting), fitting[0])
    return name, len(shapes[name])


def task_mismatch(task: TextTask, problem: str) -> Refusal:
    fix = f"Choose another task, or export the model for this one: {_export(task)}"
    return refusal("task_mismatch", f"task={task} {problem}.", fix)


def _float_outputs(outline: Outline) -> dict[str, Shape]:
    types = output_types(outline)
    return {
        value.name: outline.shape(value.name) or shape_of(value.type) or ()
        for value in outline.model.graph.output
        if is_float(DTYPES[types[value.name] or "FP32"])
    }


def _export(task: TextTask) -> str:
    return _EXPORT.format(_EXPORT_TASKS.get(task, "text-classification"))
