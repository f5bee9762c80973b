"""Builds a model that takes text. Pooling joins the graph first, so every later step checks it."""

import hashlib
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from enginesmith.core.findings import Finding
from enginesmith.core.fixes import Fix, advise
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import FREE, Arrays, Shape, TensorSpec
from enginesmith.doctor.diagnosis.boundary import input_specs
from enginesmith.doctor.graph.outline import Outline
from enginesmith.doctor.profiles.space import Space
from enginesmith.doctor.refusal import refusal
from enginesmith.doctor.repairs.steps import fresh_path
from enginesmith.doctor.subject import Subject
from enginesmith.tasks.building import TaskBuild, TaskJob
from enginesmith.tasks.text.build import rows
from enginesmith.tasks.text.build.caches import cache_inputs, without_caches
from enginesmith.tasks.text.build.embedding import end_in_embedding
from enginesmith.tasks.text.build.fit import (
    check_vocabulary,
    refuse_entity_labels,
    task_mismatch,
    token_inputs,
)
from enginesmith.tasks.text.build.lengths import Lengths
from enginesmith.tasks.text.build.misreadings import misreadings
from enginesmith.tasks.text.build.outputs import Outputs
from enginesmith.tasks.text.build.tokenizer_file import read_tokenizer
from enginesmith.tasks.text.options import Activation, TextOptions
from enginesmith.tasks.text.spec import FAMILY, TextModel, TokenRole
from enginesmith.tasks.text.tokenizer import Tokenizer


class TextBuild(TaskBuild):
    # Its length and width are 0 until `settle`.
    text: TextModel
    _tokenizer: Tokenizer

    @staticmethod
    def claims(job: TaskJob) -> bool:
        return job.options.task in TextOptions.TASKS and job.tokenizer is not None

    def adapt_upload(self, outline: Outline, defaults: Arrays) -> Outline:
        job, options = self.job, self.job.options
        task = options.token_task
        assert task is not None
        assert job.tokenizer is not None
        if options.image:
            raise task_mismatch(task, "takes text, so it has no use for the option image")
        self._tokenizer = read_tokenizer(job.tokenizer)
        specs = input_specs(outline, defaults)
        caches = cache_inputs(outline, specs)
        inputs = token_inputs([spec for spec in specs if spec.name not in caches], task)
        by_role = {role: spec for role in inputs for spec in specs if spec.name == inputs[role]}
        for finding in check_vocabulary(self._tokenizer, by_role, task, options.pad_id):
            job.note(finding)
        if caches:
            to = fresh_path(job.work_dir, "uncached")
            outline = Outline(without_caches(outline.path, to, caches, inputs["ids"]))
            message = f"Each text is sent whole, so the {len(caches)} cache inputs stay empty."
            job.note(Finding("info", "text_input", message))
        content = job.tokenizer.read_bytes()
        text = TextModel(
            *(task, 0, inputs, "", 0, hashlib.sha256(content).hexdigest(), len(content)),
            pad_id=options.pad_id,
            truncation_side=options.truncation_side or "right",
            prompts=options.prompts,
            default_prompt=options.default_prompt,
        )
        outputs = Outputs(outline, task)
        self.text = self._read(outline, outputs, text, by_role)
        if task == "embed":
            self.text, outline = end_in_embedding(job, outline, outputs, self.text)
        return outline

    def _read(
        self,
        outline: Outline,
        outputs: Outputs,
        text: TextModel,
        specs: Mapping[TokenRole, TensorSpec],
    ) -> TextModel:
        """Adds the output to take, and the form of a row."""
        job, options, tokenizer = self.job, self.job.options, self._tokenizer
        must_pool = options.pooling is not None
        if job.earlier:
            kept = FAMILY.stored(job.earlier)
            source = outputs.choose(kept.source or outputs.usual(must_pool), must_pool)
            text = replace(text, first_position=kept.first_position, pad_length=kept.pad_length)
            return replace(text, source=source, output=source)
        source = outputs.choose(options.text_output, must_pool)
        refuse_entity_labels(job.labels, text.task)
        text = replace(text, source=source, output=source)
        if (first := options.first_position) is None:
            first = rows.first_position(outline, specs.get("positions"), tokenizer)
        if (length := options.pad_length) is None:
            length = rows.pad_length(outputs, text, specs["ids"], tokenizer)
            for finding in rows.unused_padding(replace(text, pad_length=length), tokenizer):
                job.note(finding)
        return replace(text, first_position=first, pad_length=length)

    def adapt_sample(self, sample: Arrays) -> Arrays:
        ids, pooled = sample.get(self.text.inputs["ids"]), self.text.inputs.get("pooled")
        return {pooled: np.ones_like(ids)} | sample if pooled and ids is not None else sample

    def settle(self, subject: Subject) -> None:
        job, text, tokenizer = self.job, self.text, self._tokenizer
        width = self.width_of(self._output_shape(subject, text.output))
        activation: Activation = job.options.activation or ("sigmoid" if width == 1 else "softmax")
        if text.task == "embed" or subject.rules[text.output].kind in ("sigmoid", "softmax"):
            activation = "none"
        is_pair = text.task == "rerank"
        fewest = tokenizer.special_count(is_pair) + 1 + is_pair
        lengths = Lengths(subject.prober, job.recipe, text)
        if job.is_refit and job.earlier:
            length = FAMILY.stored(job.earlier).max_length
        else:
            length = lengths.settle(job.options.max_length, fewest)
        is_padded = text.pad_length or lengths.shortest > fewest or lengths.has_steps
        is_guessed = text.pad_id is None and not tokenizer.names_pad_id
        if is_padded and is_guessed and job.recipe.base is not None and not job.earlier:
            rows.require_known_pad_id(subject, text, job.recipe.base)
        self.text = replace(text, max_length=length, width=width, activation=activation)

    def width_of(self, shape: Shape) -> int:
        """Returns the size of a vector or the number of classes, or raises Refusal."""
        task, output, width = self.text.task, self.text.output, math.prod(shape[1:])
        if width < 1:
            raise task_mismatch(task, f"needs a fixed width, but '{output}' is {list(shape)}")
        if task == "rerank" and width > 2:
            problem = f"needs one score for a pair, or two classes, but '{output}' has {width}"
            raise task_mismatch(task, problem)
        return width

    def describe(self, signature: Signature, space: Space) -> Signature:
        text = self.text
        ends = [profile.inputs[text.inputs["ids"]].max[1] for profile in signature.profiles]
        if FREE not in ends and max(ends) < text.max_length:
            if self.job.options.max_length or text.pad_length:
                raise refusal(
                    "max_length_mismatch",
                    f"The engine builds for {max(ends)} tokens, and not for {text.max_length}.",
                    advise("To cut texts there, use {}.", max_length=max(ends)),
                )
            text = self.text = replace(text, max_length=max(ends))
        self.job.note(self._text_input(text))
        return FAMILY.mark(signature, text)

    def misreadings(self, stored: Signature) -> Iterable[tuple[str, Fix | str]]:
        assert self.job.tokenizer is not None
        return misreadings(self.job, FAMILY.stored(stored), read_tokenizer(self.job.tokenizer))

    def _text_input(self, text: TextModel) -> Finding:
        long = "read in windows of" if text.task == "entities" else "cut to"
        message = (
            f"The model takes text, for task={text.task}. Texts are {long} {text.max_length} "
            f"tokens{f', and padded to {text.pad_length}' * bool(text.pad_length)}."
        )
        if text.first_position:
            message += f" Positions begin at {text.first_position}."
        fix = advise("If the model's card names another length, state it as {}.", max_length="N")
        return Finding("info", "text_input", message, None if self.job.options.max_length else fix)

    def _output_shape(self, subject: Subject, name: str) -> Shape:
        base = self.job.recipe.base
        if base is None or not subject.prober.works(base):
            return subject.outline.shape(name) or (FREE, FREE)
        return subject.prober.case(base).outputs[name].shape


BUILD = TextBuild
