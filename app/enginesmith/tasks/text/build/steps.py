"""Builds a model that takes text. Pooling joins the graph first, so every later step checks it."""

import hashlib
import math
from dataclasses import replace

from enginesmith.core.findings import Finding
from enginesmith.core.fixes import advise, joined, offer
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import FREE, Arrays, Shape
from enginesmith.doctor.diagnosis.boundary import input_specs
from enginesmith.doctor.graph.outline import Outline
from enginesmith.doctor.profiles.space import Space
from enginesmith.doctor.refusal import refusal
from enginesmith.doctor.subject import Subject
from enginesmith.tasks.building import TaskBuild, TaskJob
from enginesmith.tasks.text.build.fit import (
    check_vocabulary,
    task_mismatch,
    task_output,
    token_inputs,
)
from enginesmith.tasks.text.build.tokenizer_file import read_tokenizer
from enginesmith.tasks.text.options import TextOptions
from enginesmith.tasks.text.spec import EMBEDDING, FAMILY, Activation, TextModel

_POOLINGS = {
    "mean": "the mean over its tokens of",
    "cls": "the first token of",
    "last": "the last token of",
    None: "the model's own",
}


class TextBuild(TaskBuild):
    # Its length and width are 0 until `settle`.
    _text: TextModel
    # The shortest text's, with the special ones.
    _fewest_tokens: int

    @staticmethod
    def claims(job: TaskJob) -> bool:
        return job.options.text_task is not None and job.tokenizer is not None

    def adapt_upload(self, outline: Outline, defaults: Arrays) -> Outline:
        options: TextOptions = self.job.options
        task, path = options.text_task, self.job.tokenizer
        assert task is not None
        assert path is not None
        if self.job.options.image:
            raise task_mismatch(task, "takes text, so it has no use for the option image")
        tokenizer = read_tokenizer(path)
        specs = {spec.name: spec for spec in input_specs(outline, defaults)}
        inputs = token_inputs(list(specs.values()), task)
        for finding in check_vocabulary(tokenizer, {r: specs[n] for r, n in inputs.items()}, task):
            self.job.note(finding)
        output, rank = task_output(outline, task, must_pool=options.pooling is not None)
        content = path.read_bytes()
        digest = hashlib.sha256(content).hexdigest()
        self._text = TextModel(task, 0, inputs, output, 0, digest, len(content))
        self._fewest_tokens = tokenizer.special_count(task == "rerank") + 1 + (task == "rerank")
        if task != "embed":
            return outline

        from enginesmith.doctor.repairs.steps import fresh_path
        from enginesmith.tasks.text.build.pooling import with_embedding

        pooling = (options.pooling or "mean") if rank == 3 else None
        normalize = options.normalize is not False
        self._text = replace(self._text, output=EMBEDDING, pooling=pooling, normalize=normalize)
        message = (
            f"The model now gives '{EMBEDDING}' in place of its outputs: for each text, "
            f"{_POOLINGS[pooling]} '{output}'{', at unit length' * normalize}."
        )
        fix = advise(
            "If the model's card names another pooling, state it: {} or {}.",
            pooling=("cls", "last"),
        )
        self.job.note(
            Finding("info", "pooled", message, fix if pooling and not options.pooling else None)
        )
        to = fresh_path(self.job.work_dir, "pooled")
        return Outline(
            with_embedding(outline.path, to, output, inputs.get("mask"), pooling, normalize)
        )

    def settle(self, subject: Subject) -> None:
        text = self._text
        shape = self._output_shape(subject, text.output)
        width = math.prod(shape[1:])
        if width < 1:
            raise task_mismatch(
                text.task, f"needs a fixed width, but '{text.output}' is {list(shape)}"
            )
        if text.task == "rerank" and width > 2:
            problem = f"needs one score for a pair, or two classes, but '{text.output}' has {width}"
            raise task_mismatch(text.task, problem)
        activation: Activation = "sigmoid" if width == 1 else "softmax"
        if text.task == "embed" or subject.rules[text.output].kind in ("sigmoid", "softmax"):
            activation = "none"
        length = self._max_length(subject, text)
        self._text = replace(text, max_length=length, width=width, activation=activation)
        message = f"The model takes text, for task={text.task}. Texts are cut to {length} tokens."
        self.job.note(Finding("info", "text_input", message))

    def describe(self, signature: Signature, space: Space) -> Signature:
        return FAMILY.mark(signature, self._text)

    def _output_shape(self, subject: Subject, name: str) -> Shape:
        base = self.job.recipe.base
        if base is None or not subject.prober.works(base):
            return subject.outline.shape(name) or (FREE, FREE)
        return subject.prober.case(base).outputs[name].shape

    def _max_length(self, subject: Subject, text: TextModel) -> int:
        space, ids, stated = subject.prober.space, text.inputs["ids"], self.job.options.max_length
        if space.batch_axes().get(ids):
            message = f"'{ids}' is [tokens, batch], and a tokenizer gives [batch, tokens]."
            raise refusal(
                "tokenizer_mismatch", message, "Export it with the batch first.", input=ids
            )
        profiles = self.job.recipe.profiles
        tried = [space.profile("", planned.spans).inputs[ids] for planned in profiles]
        shortest, longest = min(r.min[1] for r in tried), max(r.max[1] for r in tried)
        if "mask" not in text.inputs and shortest > self._fewest_tokens:
            raise refusal(
                "tokenizer_mismatch",
                f"The model takes at least {shortest} tokens, and has no attention_mask to hide "
                "the padding of shorter texts.",
                "Export it with that input, or with a free length.",
                input=ids,
            )
        is_unbounded = any(
            planned.profile(space).inputs[ids].max[1] == FREE for planned in profiles
        )
        if stated and stated > longest and not is_unbounded:
            raise refusal(
                "max_length_mismatch",
                f"max_length is {stated}, but the model and its profiles take {longest} tokens.",
                joined(
                    offer("Use {}.", max_length=longest),
                    "If the model takes more, state a profile to match.",
                ),
            )
        if (length := stated or longest) < self._fewest_tokens:
            message = f"A length of {length} leaves no room for text beside the special tokens."
            raise refusal("max_length_mismatch", message, f"Allow at least {self._fewest_tokens}.")
        return length


BUILD = TextBuild
