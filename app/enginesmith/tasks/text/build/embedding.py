"""Decides how an embedder's output becomes its vectors, and says so."""

from dataclasses import replace

from enginesmith.core.findings import Finding
from enginesmith.core.fixes import advise
from enginesmith.doctor.graph.outline import Outline
from enginesmith.doctor.refusal import refusal
from enginesmith.doctor.repairs.steps import fresh_path
from enginesmith.tasks.building import TaskJob
from enginesmith.tasks.text.build.outputs import Outputs
from enginesmith.tasks.text.build.pooling import with_embedding
from enginesmith.tasks.text.build.pooling_mask import with_pooling_mask
from enginesmith.tasks.text.options import TextOptions
from enginesmith.tasks.text.spec import EMBEDDING, POOLING_MASK, TextModel

POOLINGS = {
    "mean": "the mean over its tokens of",
    "cls": "the first token of",
    "last": "the last token of",
    None: "the model's own",
}


def end_in_embedding(
    job: TaskJob, outline: Outline, outputs: Outputs, text: TextModel
) -> tuple[TextModel, Outline]:
    options: TextOptions = job.options
    source, inputs, path = text.output, text.inputs, outline.path
    pooling = (options.pooling or "mean") if outputs.rank(source) == 3 else None
    normalize, width = options.normalize is not False, options.truncate_dim
    if options.include_prompt is False and "pooled" not in inputs:
        states = None if pooling else outputs.hidden_states()
        if not pooling and not (states and "mask" in inputs):
            raise refusal(
                "task_mismatch",
                f"include_prompt is false, but the graph pools '{source}' by itself, and shows "
                "no hidden states or mask by which to leave the prompt out.",
                "Export it with the output token_embeddings and the input attention_mask.",
            )
        to = fresh_path(job.work_dir, "masked")
        path = with_pooling_mask(path, to, inputs["ids"], inputs.get("mask"), states)
        inputs = inputs | {"pooled": POOLING_MASK}

    message = (
        f"The model now gives '{EMBEDDING}' in place of its outputs: for each text, "
        f"{POOLINGS[pooling]} '{source}'{', at unit length' * normalize}"
        f"{f', cut to its first {width} values' * bool(width)}."
    )
    fix = advise(
        "If the model's card names another pooling, state it: {} or {}.", pooling=("cls", "last")
    )
    job.note(Finding("info", "pooled", message, fix if pooling and not options.pooling else None))
    if options.pooling and not pooling:
        message = f"pooling={options.pooling} has no effect, as '{source}' is pooled already."
        job.note(Finding("warning", "pooled", message, "Drop pooling."))

    to, mask = fresh_path(job.work_dir, "pooled"), inputs.get("pooled") or inputs.get("mask")
    pooled = with_embedding(path, to, source, mask, pooling, normalize, width)
    text = replace(text, inputs=inputs, output=EMBEDDING, pooling=pooling)
    return replace(text, normalize=normalize, truncate_dim=width), Outline(pooled)
