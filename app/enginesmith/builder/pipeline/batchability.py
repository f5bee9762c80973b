"""Whether requests may share a run of the engine: batching and padding must be earned."""

from dataclasses import replace

from enginesmith.backends.interface import Engine
from enginesmith.builder.pipeline.images import pixel_inputs
from enginesmith.builder.pipeline.state import BuildContext, Subject
from enginesmith.core.findings import Finding
from enginesmith.core.signature import Padding, Signature
from enginesmith.core.tensors import FREE, Arrays, TensorSpec
from enginesmith.doctor.profiles.space import Sizes, Spans, corners, resized
from enginesmith.doctor.proofs.padding import PaddingTest, length_axes
from enginesmith.doctor.proofs.rows import RowTest, Run, layout_obstacle
from enginesmith.doctor.proofs.tolerances import TOLERANCES
from enginesmith.doctor.refusal import listed, refusal

_ROWS = 3
_SMALL_SIZES = {"length": 24, "spatial": 64}
# The largest batch is tried too, if it costs no more than this.
_CHEAP = 2**19


def with_batching(
    build: BuildContext, subject: Subject, signature: Signature, engine: Engine | None
) -> Signature:
    """Tests the graph on ONNX Runtime or, with no reference, `engine` itself."""
    options, space = build.job.options, subject.prober.space
    if options.batching == "off":
        return replace(signature, batchable=False, padding=None)
    obstacle = layout_obstacle(space, signature.outputs)
    if obstacle is None and subject.no_reference and engine is None:
        obstacle = "neither the model nor its engine can run on this host, to test its rows"
    if obstacle is None:
        tests = _Tests(build, subject, engine if subject.no_reference else None)
        obstacle = tests.row_obstacle()
    if obstacle and options.pad:
        message = f"Padding lets requests share a batch, and these cannot: {obstacle}."
        raise refusal("padding_impossible", message, "Drop pad.")
    if obstacle:
        fixed = all(spec.shape[:1] != (FREE,) for spec in space.specs)
        fix = "If that axis is the batch, free it with dynamic_batch=true."
        message = f"Requests run one at a time, never batched together: {obstacle}."
        build.note(Finding("info", "not_batchable", message, fix if fixed else None))
        return replace(signature, batchable=False, padding=None)

    build.reporter.log("Rows are independent, so requests can share a batch")
    inputs = _named_alike(signature.inputs, {spec.name: 0 for spec in space.specs}, "batch")
    padding = tests.padding() if options.pad else None
    if padding:
        inputs = _named_alike(inputs, padding.input_axes, "length")
    return replace(signature, inputs=inputs, batchable=True, padding=padding)


class _Tests:
    def __init__(self, build: BuildContext, subject: Subject, engine: Engine | None) -> None:
        self._build, self._subject, self._engine = build, subject, engine
        self._space = subject.prober.space
        profiles, batch = build.recipe.profiles, self._space.batch[0]
        self._profile = max(range(len(profiles)), key=lambda i: profiles[i].spans[batch][2])
        self._spans: Spans = profiles[self._profile].spans
        # An engine picks other kernels for other shapes.
        tolerance = TOLERANCES[subject.precision].tensorrt if engine else subject.proof_tolerance
        run: Run = self._run
        self._arguments = (run, subject.prober, subject.rules, tolerance)
        self._sizes = self._small_sizes()

    def row_obstacle(self) -> str | None:
        space = self._space
        low, _, high = self._spans[space.batch[0]]
        fewest = max(low, 1)
        # The graph, unlike an engine, also runs batches past the profile, which get split.
        batches = [min(max(_ROWS, fewest + 1), high) if self._engine else max(_ROWS, fewest + 1)]
        if batches[0] <= fewest:
            return "its profiles allow only one batch size"
        if high > batches[0] and space.cost(resized(self._sizes, space.batch, high)) <= _CHEAP:
            batches.append(high)
        test = RowTest(*self._arguments)
        return test.obstacle(self._sizes, batches, fewest) or test.unrelated_batches(self._sizes)

    def padding(self) -> Padding:
        build, space, fills = self._build, self._space, self._build.job.options.pad
        profiles = build.recipe.profiles
        places = length_axes(space, fills, [planned.published for planned in profiles])
        spans = [self._spans] if self._engine else [planned.spans for planned in profiles]
        low = max(min(one[places[0]][0] for one in spans), 1)
        high = max(low + 1, *(one[places[0]][2] for one in spans))
        fewest, _, most = self._spans[space.batch[0]]
        sizes = resized(self._sizes, space.batch, min(max(fewest, 2), most))
        padding = PaddingTest(*self._arguments).prove(fills, places, sizes, low, high)
        message = f"Padding leaves the answers unchanged, at lengths from {low}."
        if defaulted := [name for name in padding.fills if name not in fills]:
            message += f" The option pad had no fill for {listed(defaulted)}, so 0 is used."
        build.note(Finding("info", "padding_proved", message))
        return padding

    def _run(self, inputs: Arrays) -> Arrays:
        if self._engine:
            return self._engine.run(pixel_inputs(self._build, inputs), self._profile)
        subject = self._subject
        graph = subject.graph if subject.prober.rows else subject.prober.model
        return self._build.reference.run(graph, inputs)

    def _small_sizes(self) -> Sizes:
        space, base = self._space, self._build.recipe.base
        if base is None:
            return space.shrink(corners(self._spans)[1], corners(self._spans)[0], _CHEAP)
        small = tuple(
            min(size, _SMALL_SIZES.get(axis.role, size))
            for axis, size in zip(space.axes, base, strict=True)
        )
        return small if self._subject.prober.is_sound(small) else base


def _named_alike(inputs: list[TensorSpec], axes: dict[str, int], default: str) -> list[TensorSpec]:
    """One name for axes that a request must give one size, so that the API checks it."""
    names = {s.dim_names[axes[s.name]] for s in inputs if s.name in axes}
    others = {n for s in inputs for i, n in enumerate(s.dim_names) if i != axes.get(s.name)}
    name = names.pop() if len(names) == 1 else None
    if name is None:
        name = default
        while name in others:
            name += "_"
    return [
        replace(
            spec,
            dim_names=tuple(
                name if index == axes.get(spec.name) else old
                for index, old in enumerate(spec.dim_names)
            ),
        )
        for spec in inputs
    ]
