"""Checks that a graph can take a tokenizer's rows, and that its labels suit its task."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from enginesmith.core.findings import Finding
from enginesmith.core.fixes import advise, joined
from enginesmith.core.labels import read_labels
from enginesmith.core.tensors import TensorSpec
from enginesmith.doctor.refusal import Refusal, listed, refusal
from enginesmith.tasks.text.options import TokenTask
from enginesmith.tasks.text.spec import TokenRole
from enginesmith.tasks.text.tokenizer import Tokenizer

# The first that matches. What matches none holds the ids.
_ROLE_NAMES: dict[TokenRole, str] = {
    "pooled": "pool",
    "mask": "mask|attention",
    "types": "type|segment",
    "positions": "position",
}
_EXPORT = "enginesmith upload FOLDER --export, where FOLDER holds its weights"
_OWN_TOKENIZER = "Upload the tokenizer.json that was published with this model."
# Tables are often rounded up by a few hundred rows.
_SPARE_ROWS, _SPARE_SHARE = 512, 0.03


def token_inputs(specs: Sequence[TensorSpec], task: TokenTask) -> dict[TokenRole, str]:
    roles: dict[TokenRole, str] = {}
    foreign = []
    for spec in sorted(specs, key=lambda spec: spec.name != "input_ids"):
        named = (role for role, words in _ROLE_NAMES.items() if re.search(words, spec.name, re.I))
        role: TokenRole = next(named, "ids")
        kinds = "biuf" if role in ("mask", "pooled") else "iu"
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
            f"Export it with only those inputs: {_EXPORT}. Or drop tokenizer "
            "and task, and send tensors.",
            input=next(iter(foreign), None),
        )
    return roles


def check_vocabulary(
    tokenizer: Tokenizer, specs: Mapping[TokenRole, TensorSpec], task: TokenTask, pad_id: int | None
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
    if pad_id is not None and pad_id >= rows:
        message = f"pad_id is {pad_id}, but the model's vocabulary has {rows} rows."
        fix = "State the pad_token_id of its config.json."
        raise refusal("tokenizer_mismatch", message, fix, input=ids.name)
    if rows - count <= max(_SPARE_ROWS, _SPARE_SHARE * rows):
        return []
    message = (
        f"The tokenizer has {count} tokens, and the model's vocabulary {rows}. If it is another "
        "model's, every answer will be wrong."
    )
    return [Finding("warning", "tokenizer_mismatch", message, _OWN_TOKENIZER, input=ids.name)]


def refuse_entity_labels(labels: Path | None, task: TokenTask) -> None:
    """Refuses a model for entities that was exported as a classifier, whose head is untrained."""
    names = read_labels(labels) if labels and task != "entities" else []
    begun = {name[2:] for name in names if name.startswith("B-")}
    if kinds := sorted(kind for kind in begun if f"I-{kind}" in names):
        raise refusal(
            "task_mismatch",
            f"Labels such as B-{kinds[0]} and I-{kinds[0]} name single tokens, so this model "
            f"finds entities. With task={task} its scores would mean nothing.",
            joined(advise("Export it for that, and upload it with {}:", task="entities"), _EXPORT),
        )


def task_mismatch(task: TokenTask, problem: str) -> Refusal:
    fix = joined(
        advise("Choose another task, or {} and no tokenizer for plain tensors.", task="none"),
        f"If the model was trained for this one, export it so: {_EXPORT}",
    )
    return refusal("task_mismatch", f"task={task} {problem}.", fix)
