"""Decides whether requests may share a run of the engine. Batching and padding must be proved."""

import copy
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from onnx import TensorProto

from enginesmith.backends.interface import Engine
from enginesmith.builder.steps.context import BatchingProof, BuildContext
from enginesmith.core.findings import Finding, Severity
from enginesmith.core.fixes import advise, offer
from enginesmith.core.signature import PROOF_REVISION, Padding, Signature
from enginesmith.core.tensors import Arrays
from enginesmith.doctor.diagnosis.input_uses import sets_shapes_by_any_arithmetic
from enginesmith.doctor.graph.outline import Outline, edited_copy, with_outputs
from enginesmith.doctor.profiles.fixed_batch import with_free_batch
from enginesmith.doctor.profiles.space import Clues, Sizes, Space, Spans, corners, resized
from enginesmith.doctor.proofs.padding import PaddingTest, length_axes, likely_fills, traced_lengths
from enginesmith.doctor.proofs.rows import (
    RowsDepend,
    RowTest,
    require_batch_layout,
    require_rowwise_wiring,
)
from enginesmith.doctor.proofs.saturation import saturated_values
from enginesmith.doctor.proofs.size_uses import node_using_size
from enginesmith.doctor.proofs.stand_in import compute_in_float32
from enginesmith.doctor.proofs.tolerances import TOLERANCES
from enginesmith.doctor.refusal import Refusal, listed, refusal
from enginesmith.doctor.subject import Subject

if TYPE_CHECKING:  # It imports onnx-ir, which a model with a fixed batch does not wait for.
    from enginesmith.doctor.proofs.row_flow import Tracer

_ROWS = 3
_SMALL_SIZES = {"length": 24, "spatial": 64}
# The largest batch is tried too, if it costs no more than this.
_CHEAP = 2**19


def with_batching(
    build: BuildContext, subject: Subject, signature: Signature, engine: Engine | None
) -> Signature:
    """Tests the graph on ONNX Runtime or, with no reference, `engine` itself."""
    if subject.no_reference:
        proof = _prove_batching(build, subject, engine)
    else:
        proof = prove_on_reference(build, subject)
        build.findings += [one for one in proof.findings if one not in build.findings]
    if (axes := proof.batch_axes) is None:
        return signature
    outputs = [replace(spec, batch_axis=axes[spec.name]) for spec in signature.outputs]
    proved = replace(signature, batchable=True, proof_revision=PROOF_REVISION)
    return replace(proved, outputs=outputs, padding=proof.padding)


def prove_on_reference(build: BuildContext, subject: Subject) -> BatchingProof:
    """Runs the proofs once for each graph and its profiles. Its caller notes the findings."""
    recipe = build.recipe
    key = repr((subject.graph, recipe.repairs, recipe.profiles, recipe.base, subject.prober.rows))
    if key not in build.proofs:
        aside = copy.copy(build)
        aside.findings = []
        build.proofs[key] = replace(_prove_batching(aside, subject, None), findings=aside.findings)
    return build.proofs[key]


def _prove_batching(build: BuildContext, subject: Subject, engine: Engine | None) -> BatchingProof:
    options, space = build.job.options, subject.prober.space
    if options.batching == "off":
        return BatchingProof(None)
    try:
        require_batch_layout(space, subject.rules)
        if subject.no_reference and engine is None:
            raise RowsDepend("neither the model nor its engine can run on this host, to test them")
        tests = _Tests(build, subject, engine)
        axes = tests.rows()
    except RowsDepend as obstacle:
        if options.fills:
            message = f"Padding lets requests share a batch, and these cannot: {obstacle}."
            raise refusal("padding_impossible", message, "Drop pad.") from None
        fix = offer("If the first axis is the batch, free it with {}.", dynamic_batch=True)
        can_help = _may_batch_once_freed(subject)
        build.note(replace(_not_batchable(obstacle), fix=fix if can_help else None))
        return BatchingProof(None)

    build.reporter.log("Rows are independent, so requests can share a batch")
    return BatchingProof(axes, None if options.pad == "off" else tests.padding())


def with_batching_rechecked(build: BuildContext, subject: Subject, stored: Signature) -> Signature:
    """Takes away whatever batching and padding a stored build cannot prove today.

    With no reference, the tests that its engine passed stand, and only the wiring is checked.
    """
    stored = replace(stored, proof_revision=PROOF_REVISION)
    try:
        require_batch_layout(subject.prober.space, subject.rules)
        tests = _Tests(build, subject, None)
        if subject.no_reference:
            require_rowwise_wiring(subject.outline, subject.prober.space)
        else:
            tests.rows()
    except RowsDepend as obstacle:
        build.note(_not_batchable(obstacle))
        return stored.unshared()
    if stored.padding and not tests.still_holds(stored.padding):
        return replace(stored, padding=None)
    return stored


def _not_batchable(obstacle: RowsDepend) -> Finding:
    message = f"Requests run one at a time, never batched together: {obstacle}."
    return Finding("info", "not_batchable", message)


def _may_batch_once_freed(subject: Subject) -> bool:
    space = subject.prober.space
    freed = with_free_batch(space.specs)
    if space.batch or subject.no_reference or not freed:
        return False
    try:
        clues = {spec.name: Clues() for spec in freed}
        require_batch_layout(Space(freed, space.valued, clues), subject.rules)
    except RowsDepend:
        return False
    return True


def rows_are_apart(build: BuildContext, subject: Subject, sizes: Sizes) -> bool:
    """Tells whether no data crosses the axes that the prober's space now takes for the batch."""
    prober = subject.prober
    test = RowTest(partial(build.reference.run, prober.model), prober, subject.rules, 0)
    try:
        axes = test.output_axes(sizes, 2, _ROWS)
    except RowsDepend:
        return False
    inputs = prober.inputs(resized(sizes, prober.space.batch, _ROWS), 0)
    return not _open_tracer(build, subject, prober.model).batch_dependence([inputs], axes)


def _open_tracer(build: BuildContext, subject: Subject, graph: Path) -> "Tracer":
    from enginesmith.doctor.proofs.row_flow import Tracer

    if subject.precision == "bf16":  # Nodes are run on numpy's arrays, which lack that type.
        widen = partial(compute_in_float32, types=[TensorProto.BFLOAT16])
        graph = edited_copy(graph, build.job.work_dir, widen)
    return Tracer(graph, subject.prober.space.batch_axes())


class _Tests:
    def __init__(self, build: BuildContext, subject: Subject, engine: Engine | None) -> None:
        self._build, self._subject, self._engine = build, subject, engine
        self._space = subject.prober.space
        profiles, batch = build.recipe.profiles, self._space.batch[0]
        self._profile = max(range(len(profiles)), key=lambda i: profiles[i].spans[batch][2])
        self._spans: Spans = profiles[self._profile].spans
        # An engine picks other kernels for other shapes.
        tolerance = TOLERANCES[subject.precision].tensorrt if engine else subject.proof_tolerance
        self._graph = subject.graph if subject.prober.rows else subject.prober.model
        self._arguments = (subject.prober, subject.rules, tolerance)
        self._sizes = self._small_sizes()

    def rows(self) -> dict[str, int]:
        """Returns the batch axis of each output. Raises RowsDepend."""
        space, subject, sizes = self._space, self._subject, self._sizes
        low, _, high = self._spans[space.batch[0]]
        fewest = max(low, 1)
        # The graph, unlike an engine, also runs batches past the profile, which get split.
        batches = [min(max(_ROWS, fewest + 1), high) if self._engine else max(_ROWS, fewest + 1)]
        if batches[0] <= fewest:
            raise RowsDepend("its profiles allow only one batch size")
        if high > batches[0] and space.cost(resized(sizes, space.batch, high)) <= _CHEAP:
            batches.append(high)
        test = RowTest(partial(self._run, self._graph), *self._arguments)
        axes = test.output_axes(sizes, fewest, batches[0])
        if self._engine:
            require_rowwise_wiring(subject.outline, space)
        else:
            self._trace_rows(axes, batches[-1])
        for batch in batches:
            test.compare(sizes, fewest, batch, axes, is_followed=not self._engine)
        return axes

    def padding(self) -> Padding | None:
        build, fills = self._build, self._build.job.options.fills
        if fills:
            return self._prove(fills, is_asked=True)
        if self._engine and saturated_values(self._subject.outline):
            return None  # An engine does not show its inner values.
        published = [planned.published for planned in build.recipe.profiles]
        refused = []
        for guess in likely_fills(self._space, published):
            try:
                return self._prove(guess, is_asked=False)
            except Refusal as error:
                refused += error.findings
        if refused:
            message = f"Only requests of one length share a run. {refused[0].message}"
            fix = advise(
                "If other fills hide the padded places, name them, as in {}.", pad="ids:2,mask:0"
            )
            build.note(Finding("info", "not_padded", message, fix))
        return None

    def still_holds(self, padding: Padding) -> bool:
        """Proves a stored build's padding again, and notes why if that fails."""
        if self._subject.no_reference:
            if found := self._wired_length():
                self._note_length(found)
            return not found
        try:
            return (
                self._prove(padding.fills, is_asked=bool(self._build.job.options.fills)) is not None
            )
        except Refusal as refused:
            message = f"Only requests of one length share a run. {refused.findings[0].message}"
            self._build.note(Finding("info", "not_padded", message))
            return False

    def _trace_rows(self, axes: dict[str, int], largest: int) -> None:
        """Traces small batches and the `largest`, as x[i % 4] stays within its row up to 4 rows."""
        from enginesmith.doctor.proofs.row_flow import MOST_ROWS

        # A loop is followed for only a few steps, and one over many rows would not end in them.
        has_loop = any(node.op == "Loop" for node in self._subject.outline.nodes)
        third = 2 if has_loop or largest == _ROWS else min(largest, MOST_ROWS)
        batches = [
            self._subject.prober.inputs(resized(self._sizes, self._space.batch, rows), 0)
            for rows in sorted((1, _ROWS, third))
        ]
        if found := self._tracer.batch_dependence(batches, axes):
            raise RowsDepend(found)

    def _trace_length(self, padding: Padding, sizes: Sizes, span: tuple[int, int]) -> str | None:
        axes = enumerate(self._space.axes)
        places = [place for place, axis in axes if padding.input_axes.get(axis.input) == axis.index]
        by_length = {
            length: self._subject.prober.inputs(resized(sizes, places, length), 0)
            for length in traced_lengths(*span)
        }
        return self._tracer.length_dependence(by_length, padding.output_axes)

    def _sizing_setting(self) -> str | None:
        """Finds an input such as a ratio, of which the runs have tried only a few values."""
        space, outline = self._space, self._subject.outline
        for name in (spec.name for spec in space.specs if spec.name not in space.batch_axes()):
            if sets_shapes_by_any_arithmetic(outline, name):
                return f"the values of input '{name}' set a size, which padding could change"
        return None

    def _wired_length(self) -> str | None:
        user = node_using_size(self._subject.outline, is_batch=False)
        return f"node '{user.label}' ({user.op}) can use the padded length" if user else None

    def _note_length(self, dependence: str) -> None:
        """Notes that lengths are not padded.

        No run has shown a wrong answer, so even a build that asks for padding goes on.
        """
        severity: Severity = "warning" if self._build.job.options.fills else "info"
        message = f"Only requests of one length share a run, as {dependence}."
        fix = "If the model needs the real length, have it sum its mask."
        self._build.note(Finding(severity, "not_padded", message, fix))

    def _prove(self, fills: dict[str, float], is_asked: bool) -> Padding | None:
        """Raises Refusal if a run shows that these fills change an answer."""
        build, space = self._build, self._space
        profiles = build.recipe.profiles
        places = length_axes(space, fills, [planned.published for planned in profiles])
        spans = [self._spans] if self._engine else [planned.spans for planned in profiles]
        low = max(min(one[places[0]][0] for one in spans), 1)
        high = max(low + 1, *(one[places[0]][2] for one in spans))
        fewest, _, most = self._spans[space.batch[0]]
        sizes = resized(self._sizes, space.batch, min(max(fewest, 2), most))
        test = PaddingTest(partial(self._run, self._opened_graph), *self._arguments)
        padding = test.prove(fills, places, sizes, (low, high), is_asked)
        found = self._sizing_setting() or (
            self._wired_length()
            if self._engine
            else self._trace_length(padding, sizes, (low, high))
        )
        if found:
            self._note_length(found)
            return None
        used = ",".join(f"{name}:{fill:g}" for name, fill in padding.fills.items())
        message = f"Padding with {used} leaves the answers unchanged, at lengths from {low}."
        if defaulted := [name for name in padding.fills if name not in fills]:
            message += f" The option pad had no fill for {listed(defaulted)}, so 0 is used."
        build.note(Finding("info", "padding_proved", message))
        return padding

    @cached_property
    def _tracer(self) -> "Tracer":
        # A repair may have made plain what the upload does by data-dependent indices.
        is_repaired = self._build.recipe.proved_repairs
        graph = self._subject.graph if is_repaired else self._subject.prober.model
        return _open_tracer(self._build, self._subject, graph)

    @cached_property
    def _opened_graph(self) -> Path:
        """A copy of the graph that also returns the values that its last steps flatten."""
        if self._engine:
            return self._graph
        is_rewritten = self._subject.prober.rows
        inner = saturated_values(Outline(self._graph) if is_rewritten else self._subject.outline)
        return with_outputs(self._graph, self._build.job.work_dir, inner)

    def _run(self, graph: Path, inputs: Arrays) -> Arrays:
        if self._engine:
            return self._engine.run(self._build.task.engine_inputs(inputs), self._profile)
        return self._build.reference.run(graph, inputs)

    def _small_sizes(self) -> Sizes:
        space, base = self._space, self._build.recipe.base
        if base is None:
            return space.shrink(corners(self._spans)[1], corners(self._spans)[0], _CHEAP)
        small = tuple(
            min(size, _SMALL_SIZES.get(axis.role, size))
            for axis, size in zip(space.axes, base, strict=True)
        )
        # An empty past would hide what becomes of its rows.
        options = (space.moved(sizes, space.of_role("past"), 2) for sizes in (small, base))
        return next(filter(self._subject.prober.is_sound, options), base)
