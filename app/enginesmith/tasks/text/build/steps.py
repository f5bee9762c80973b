"""Text tasks in a build. Pooling joins the graph first, so every later step checks it too."""

import hashlib
import math
from dataclasses import replace

from enginesmith.builder.steps.context import BuildContext, Subject
from enginesmith.core.findings import Finding
from enginesmith.core.tensors import FREE, Shape
from enginesmith.doctor.diagnosis.boundary import input_specs
from enginesmith.doctor.graph.outline import Outline
from enginesmith.doctor.refusal import refusal
from enginesmith.tasks.text.build.fit import (
    check_vocabulary,
    task_mismatch,
    task_output,
    token_inputs,
)
from enginesmith.tasks.text.build.tokenizer_file import read_tokenizer
from enginesmith.tasks.text.spec import EMBEDDING, Activation, TextModel

_POOLINGS = {
    "mean": "the mean over its tokens of",
    "cls": "the first token of",
    "last": "the last token of",
    None: "the model's own",
}


def with_text_task(build: BuildContext, outline: Outline) -> Outline:
    """Begins the build's `text`. Its length and width are for `settle_text`."""
    options, path = build.job.options, build.job.tokenizer
    task = options.text_task
    if task is None or path is None:
        return outline
    tokenizer = read_tokenizer(path)
    specs = {spec.name: spec for spec in input_specs(outline, build.defaults)}
    inputs = token_inputs(list(specs.values()), task)
    build.note(*check_vocabulary(tokenizer, {r: specs[name] for r, name in inputs.items()}, task))
    output, rank = task_output(outline, task, must_pool=options.pooling is not None)
    content = path.read_bytes()
    digest = hashlib.sha256(content).hexdigest()
    build.text = TextModel(task, 0, inputs, output, 0, digest, len(content))
    build.fewest_tokens = tokenizer.special_count(task == "rerank") + 1 + (task == "rerank")
    if task != "embed":
        return outline

    from enginesmith.doctor.repairs.steps import fresh_path
    from enginesmith.tasks.text.build.pooling import with_embedding

    pooling = (options.pooling or "mean") if rank == 3 else None
    normalize = options.normalize is not False
    build.text = replace(build.text, output=EMBEDDING, pooling=pooling, normalize=normalize)
    message = (
        f"The model now gives '{EMBEDDING}' in place of its outputs: for each text, "
        f"{_POOLINGS[pooling]} '{output}'{', at unit length' * normalize}."
    )
    fix = "If the model's card names another pooling, state it: pooling=cls or pooling=last."
    build.note(Finding("info", "pooled", message, fix if pooling and not options.pooling else None))
    to = fresh_path(build.job.work_dir, "pooled")
    return Outline(with_embedding(outline.path, to, output, inputs.get("mask"), pooling, normalize))


def settle_text(build: BuildContext, subject: Subject) -> None:
    """Once the profiles are known, and before anything compiles."""
    if (text := build.text) is None:
        return
    shape = _output_shape(build, subject, text.output)
    width = math.prod(shape[1:])
    if width < 1:
        raise task_mismatch(text.task, f"needs a fixed width, but '{text.output}' is {list(shape)}")
    if text.task == "rerank" and width > 2:
        problem = f"needs one score for a pair, or two classes, but '{text.output}' has {width}"
        raise task_mismatch(text.task, problem)
    activation: Activation = "sigmoid" if width == 1 else "softmax"
    if text.task == "embed" or subject.rules[text.output].kind in ("sigmoid", "softmax"):
        activation = "none"
    length = _max_length(build, subject, text)
    build.text = replace(text, max_length=length, width=width, activation=activation)
    message = f"The model takes text, for task={text.task}. Texts are cut to {length} tokens."
    build.note(Finding("info", "text_input", message))


def _output_shape(build: BuildContext, subject: Subject, name: str) -> Shape:
    base = build.recipe.base
    if base is None or not subject.prober.works(base):
        return subject.outline.shape(name) or (FREE, FREE)
    return subject.prober.case(base).outputs[name].shape


def _max_length(build: BuildContext, subject: Subject, text: TextModel) -> int:
    space, ids, stated = subject.prober.space, text.inputs["ids"], build.job.options.max_length
    if space.batch_axes().get(ids):
        message = f"'{ids}' is [tokens, batch], and a tokenizer gives [batch, tokens]."
        raise refusal("tokenizer_mismatch", message, "Export it with the batch first.", input=ids)
    profiles = build.recipe.profiles
    tried = [space.profile("", planned.spans).inputs[ids] for planned in profiles]
    shortest, longest = min(r.min[1] for r in tried), max(r.max[1] for r in tried)
    if "mask" not in text.inputs and shortest > build.fewest_tokens:
        raise refusal(
            "tokenizer_mismatch",
            f"The model takes at least {shortest} tokens, and has no attention_mask to hide the "
            "padding of shorter texts.",
            "Export it with that input, or with a free length.",
            input=ids,
        )
    is_unbounded = any(planned.profile(space).inputs[ids].max[1] == FREE for planned in profiles)
    if stated and stated > longest and not is_unbounded:
        raise refusal(
            "max_length_mismatch",
            f"max_length is {stated}, but the model and its profiles take {longest} tokens.",
            f"Use max_length={longest}. If the model takes more, state a profile that does too.",
        )
    if (length := stated or longest) < build.fewest_tokens:
        message = f"A length of {length} leaves no room for text beside the special tokens."
        raise refusal("max_length_mismatch", message, f"Allow at least {build.fewest_tokens}.")
    return length
