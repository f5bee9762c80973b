"""Finds how a model wants its rows of tokens: where positions begin, and what fills a short row."""

import numpy as np

from enginesmith.core.findings import Finding
from enginesmith.core.fixes import advise, joined, offer
from enginesmith.core.tensors import Array, TensorSpec
from enginesmith.doctor.graph import graph_files
from enginesmith.doctor.graph.editing import constant, values_of
from enginesmith.doctor.graph.outline import Outline
from enginesmith.doctor.profiles.space import Sizes
from enginesmith.doctor.refusal import refusal
from enginesmith.doctor.subject import Subject
from enginesmith.tasks.text.build.outputs import Outputs
from enginesmith.tasks.text.spec import TextModel
from enginesmith.tasks.text.tokenizer import Tokenizer

# A table's row for padding is among its first few.
_FIRST_ROWS = 4


def first_position(outline: Outline, positions: TensorSpec | None, tokenizer: Tokenizer) -> int:
    """Returns the first token's position. RoBERTa's kind keeps a row of zeros for padding."""
    if positions is None or positions.bounds is None:
        return 0
    table = _table_of(outline, positions.name)
    empty = [] if table is None else [n for n, row in enumerate(table) if not row.any()]
    if len(empty) == 1 and empty[0] > 0:
        return empty[0] + 1
    rows, after_pad = positions.bounds[1] + 1, tokenizer.pad_id + 1
    if tokenizer.pad_id and rows % 8 == after_pad:
        raise refusal(
            "task_unclear",
            f"The model's table of positions has {rows} rows, so its positions may begin at "
            f"{after_pad}, after the pad id, as RoBERTa's do.",
            advise("State where they begin: {} or {}.", first_position=(after_pad, 0)),
            input=positions.name,
        )
    return 0


def _table_of(outline: Outline, indices: str) -> Array | None:
    """Reads the first rows of the one table that an input picks from."""
    picks = outline.downstream([indices])
    gathers = (node for node in outline.nodes if node.op == "Gather" and node.input(1) in picks)
    tables = {node.input(0) for node in gathers} & outline.constants.keys()
    if len(tables) != 1:
        return None
    values = values_of(graph_files.load(outline.path))
    table = constant(next((value for value in values if value.name in tables), None))
    return None if table is None else np.array(table[:_FIRST_ROWS])


def pad_length(outputs: Outputs, text: TextModel, ids: TensorSpec, tokenizer: Tokenizer) -> int:
    """Returns the length to which every text must be padded, or 0.

    A model that reads a row's last place, as SigLIP does, was trained on padding there.
    """
    assert text.source is not None
    has_mask, fixed = "mask" in text.inputs, tokenizer.fixed_length
    if fixed and not has_mask and ids.shape[1] == fixed:
        return fixed
    if text.task != "embed" or outputs.rank(text.source) != 2:
        return 0
    if outputs.place_read(text.source) != -1:
        return 0
    if fixed or has_mask:
        return fixed
    raise refusal(
        "task_unclear",
        f"'{text.source}' is made from a row's last place, the model has no attention_mask, and "
        "its tokenizer states no length to pad to.",
        advise(
            "State the length that it was trained with, such as SigLIP's {}, or {} for no padding.",
            pad_length=(64, 0),
        ),
    )


def unused_padding(text: TextModel, tokenizer: Tokenizer) -> list[Finding]:
    """Warns where the tokenizer's own padding is left out, though no mask would hide it."""
    if text.pad_length or "mask" in text.inputs or not tokenizer.fixed_length:
        return []
    message = (
        f"The tokenizer pads each text to {tokenizer.fixed_length} tokens. The model has no "
        "attention_mask to hide that, so it gets each text as it is."
    )
    fix = offer("If it was trained on padded rows, use {}.", pad_length=tokenizer.fixed_length)
    return [Finding("warning", "task_unclear", message, fix)]


def require_known_pad_id(subject: Subject, text: TextModel, sizes: Sizes) -> None:
    """Refuses a model whose answer depends on the id that fills its rows."""
    prober, answers = subject.prober, []
    for fill in (0, 1):
        inputs = {name: np.array(array) for name, array in prober.inputs(sizes, 0).items()}
        start = inputs[text.inputs["ids"]].shape[1] // 2 + 1
        inputs[text.inputs["ids"]][:, start:] = fill
        for name in (name for role, name in text.inputs.items() if role in ("mask", "pooled")):
            inputs[name][:, start:] = 0
        answer = prober.reference.run(prober.model, inputs, prober.rows)[text.output]
        answers.append(answer[:, :start] if answer.ndim == 3 else answer)
    slack = subject.proof_tolerance * np.abs(answers[0]).max()
    if np.abs(answers[0] - answers[1]).max() > slack:
        raise refusal(
            "task_unclear",
            "Short texts must be padded for this model, its answer depends on the id that pads "
            "them, and the tokenizer names none.",
            joined(advise("State it as {}.", pad_id="ID"), "It is config.json's pad_token_id."),
        )
