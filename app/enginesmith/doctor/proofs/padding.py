"""Shows that lengthening a request with the given fills leaves its answer unchanged."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from enginesmith.backends.interface import RunError
from enginesmith.backends.messages import without_noise
from enginesmith.core.signature import Padding
from enginesmith.core.tensors import Arrays, TensorSpec, is_float
from enginesmith.doctor.profiles.inputs import is_mask
from enginesmith.doctor.profiles.prober import COST_CAP, Prober
from enginesmith.doctor.profiles.space import Sizes, Space, Spans, resized
from enginesmith.doctor.proofs.reference import Exhausted
from enginesmith.doctor.proofs.rows import Run
from enginesmith.doctor.proofs.tolerances import TOLERANCES
from enginesmith.doctor.refusal import Refusal, listed, refusal
from enginesmith.verification.comparison import Comparer, Pair, Rule

_LONGEST_TRIED = 256


def length_axes(space: Space, fills: Mapping[str, float], profiles: Sequence[Spans]) -> list[int]:
    """Finds the axes that hold the length: one in each padded input, and any others like them."""
    specs = {spec.name: spec for spec in space.specs}
    if unknown := [name for name in fills if name not in specs]:
        message = f"The option pad names {listed(unknown)}, but the inputs are {listed(specs)}."
        raise refusal("unknown_input", message, "Use the model's own input names.")
    varying = [
        place
        for place, axis in enumerate(space.axes)
        if place not in space.batch
        and any(spans[place][0] != spans[place][2] for spans in profiles)
    ]
    places = []
    for name, fill in fills.items():
        _check_fill(specs[name], fill)
        own = [place for place in varying if space.axes[place].input == name]
        if len(own) != 1:
            raise refusal(
                "padding_impossible",
                f"Padding needs exactly one axis besides the batch whose size varies, and input "
                f"'{name}' has {len(own)}.",
                "Drop it from pad, or give it a profile in which only its length varies.",
                input=name,
            )
        places += own
    names = {space.axes[place].name for place in places}
    for place in varying:
        axis = space.axes[place]
        same_range = all(spans[place] == spans[places[0]] for spans in profiles)
        if place in places and not same_range:
            message = f"The padded inputs share one length, but '{axis.input}' has its own range."
            raise refusal("padding_impossible", message, "Give them all the same range.")
        taken = {space.axes[other].input for other in places}
        if axis.input not in taken and same_range and axis.name in names:
            places.append(place)
    return places


def likely_fills(space: Space, profiles: Sequence[Spans]) -> list[dict[str, float]]:
    """Returns the fills to try in turn. There are none unless exactly one length varies."""
    varying = [
        places
        for places in space.dimensions()
        if places[0] not in space.batch
        and any(s[places[0]][0] != s[places[0]][2] for s in profiles)
    ]
    if len(varying) != 1 or space.structure.steps[varying[0][0]] > 1:
        return []
    names = {space.axes[place].input for place in varying[0]}
    specs = [spec for spec in space.specs if spec.name in names]
    if any(spec.datatype == "BYTES" for spec in specs):
        return []
    # Some masks mark the places to hide, and some tokenizers pad with id 1.
    ones = (lambda spec: False, is_mask, lambda spec: spec.bounds and spec.bounds[1] > 1)
    options = [tuple((spec.name, float(bool(is_one(spec)))) for spec in specs) for is_one in ones]
    return [dict(option) for option in dict.fromkeys(options)]


@dataclass(frozen=True)
class _Experiment:
    inputs: Arrays
    short: int
    long: int
    # The model need not run it.
    is_extreme: bool = False
    # No place is hidden, so the model's inner values must stay the same too.
    is_unmasked: bool = False


class PaddingTest:
    """Compares padded runs with plain ones, also in any inner values that `run` returns."""

    def __init__(self, run: Run, prober: Prober, rules: Mapping[str, Rule], tolerance: float):
        self._run = run
        self._prober = prober
        self._rules = rules
        self._tolerance = tolerance

    def prove(
        self,
        given: Mapping[str, float],
        places: list[int],
        sizes: Sizes,
        span: tuple[int, int],
        is_asked: bool,
    ) -> Padding:
        """Tries lengths within `span`. An input with no fill in `given` gets 0.

        Unless it `is_asked` for, padding must also hold for values far from the usual ones.
        """
        low, high = span
        space = self._prober.space
        places = places + self._tied_axes(places, sizes, low, high)
        axes = {space.axes[place].input: space.axes[place].index for place in places}
        fills = {name: given.get(name, 0.0) for name in axes}
        cuts: dict[str, tuple[int, ...]] = {}
        # Padding often spoils just the last place, which would pass for a near tie.
        has_ties = is_asked and self._tolerance > TOLERANCES["fp32"].proof
        strict = {n: Rule() for n, r in self._rules.items() if r.kind == "jumpy" and not has_ties}
        for experiment in self._experiments(fills, places, sizes, span, is_asked):
            short, long, plain = experiment.short, experiment.long, None
            try:
                plain = self._run(experiment.inputs)
                padded = self._run(_pad(experiment.inputs, axes, fills, long))
            except RunError as error:
                if experiment.is_extreme and (plain is None or isinstance(error, Exhausted)):
                    continue  # The model does not take such values, or a CPU such lengths.
                problem = f"the model fails: {without_noise(str(error))}"
                raise self._unsafe(fills, given, short, long, problem) from None
            cut, rules = {}, {**self._rules, **strict}
            for name, array in padded.items():
                pairs = zip(plain[name].shape, array.shape, strict=False)
                found = tuple(axis for axis, pair in enumerate(pairs) if pair == (short, long))
                kept = cuts.setdefault(name, found) if name in self._rules else found
                index = (slice(short if axis in kept else None) for axis in range(array.ndim))
                cut[name] = array[tuple(index)]
                is_comparable = is_float(array.dtype) and cut[name].shape == plain[name].shape
                if experiment.is_unmasked and is_comparable:
                    rules.setdefault(name, Rule())
            expected = {name: plain[name] for name in rules}
            comparer = Comparer(rules, self._tolerance, [expected])
            for name in rules:
                if flaw := comparer.compare(name, [Pair(expected, cut)]).flaw:
                    flaw = flaw if name in self._rules else flaw.replace("output", "inner value", 1)
                    raise self._unsafe(fills, given, short, long, flaw)
        return Padding(fills, axes, cuts)

    def _experiments(
        self,
        fills: Mapping[str, float],
        places: list[int],
        sizes: Sizes,
        span: tuple[int, int],
        is_asked: bool,
    ) -> Iterator[_Experiment]:
        prober, space = self._prober, self._prober.space
        usual = [
            _Experiment(prober.inputs(resized(sizes, places, short), seed), short, long)
            for seed, (short, long) in enumerate(_length_pairs(*span))
        ]
        yield from usual
        first, specs = usual[0], [spec for spec in space.specs if spec.name in fills]
        shown = {
            spec.name: np.full_like(first.inputs[spec.name], fills[spec.name] == 0)
            for spec in filter(is_mask, specs)
        }
        yield replace(first, inputs=first.inputs | shown, is_unmasked=True, is_extreme=True)
        if not is_asked:
            for odd in _odd_values(first.inputs, [s for s in specs if not is_mask(s)]):
                yield replace(first, inputs=odd, is_extreme=True, is_unmasked=not shown)
        # Some models change past a length, as those do that rescale their positions.
        longest = space.shrink(resized(sizes, places, span[1]), resized(sizes, places, 1), COST_CAP)
        if (long := longest[places[0]]) > max(experiment.long for experiment in usual):
            yield replace(first, long=long, is_extreme=True)

    def _tied_axes(self, places: list[int], sizes: Sizes, low: int, high: int) -> list[int]:
        """Finds further axes of this length, as exporters may name it differently in each input."""
        space = self._prober.space
        taken = {space.axes[place].input for place in places}
        others = {
            space.axes[place].input: place
            for place in space.of_role("length")
            if space.axes[place].input not in taken and sizes[place] == sizes[places[0]]
        }
        length = next(n for n in (sizes[places[0]] + 1, high - 1, low) if low <= n <= high)
        try:
            self._run(self._prober.inputs(resized(sizes, places, length), 0))
        except RunError:
            return list(others.values())
        return []

    def _unsafe(
        self, fills: dict[str, float], given: Mapping[str, float], short: int, long: int, flaw: str
    ) -> Refusal:
        used = ",".join(f"{name}:{fill:g}" for name, fill in fills.items())
        message = f"Padding from length {short} to {long} with {used} changes the answer: {flaw}."
        if missing := [name for name in fills if name not in given]:
            message += f" The option pad has no fill for {listed(missing)}, so 0 was tried."
        masks = [spec.name for spec in self._prober.space.specs if is_mask(spec)]
        fix = "Give the model a mask input that hides the padded places, or drop pad."
        if masks:
            fix = (
                f"Fill '{masks[0]}' with the value that hides a place, usually 0, and make every "
                "layer that mixes places, pooling too, use the mask. Or drop pad."
            )
        return refusal("padding_changes_answers", message, fix)


def _check_fill(spec: TensorSpec, fill: float) -> None:
    with np.errstate(all="ignore"):
        stored = float(np.array(fill).astype(spec.dtype))
    fits = np.isfinite(stored) if is_float(spec.dtype) else stored == fill
    fits &= not spec.dtype.hasobject
    if not fits or (spec.bounds and not spec.bounds[0] <= fill <= spec.bounds[1]):
        valid = f" from 0 to {spec.bounds[1]}" if spec.bounds else ""
        kind = "strings" if spec.dtype.hasobject else spec.dtype
        message = f"The fill {fill:g} is not valid for '{spec.name}': it takes {kind}{valid}."
        raise refusal("padding_impossible", message, "Choose a valid fill.", input=spec.name)


def _odd_values(inputs: Arrays, specs: Sequence[TensorSpec]) -> Iterator[Arrays]:
    """Yields inputs of one sign, as only those show that a fill of 0 wins a maximum or minimum."""
    for factor in (-1, 1, -100, 100, 0.001):
        odd = {}
        for spec in specs:
            values = (np.abs(inputs[spec.name].astype(np.float64)) + 1) * factor
            if spec.bounds:
                values = np.full_like(values, spec.bounds[1] // (abs(factor) + 1) + (factor > 0))
                values = values.clip(0, spec.bounds[1])
            with np.errstate(all="ignore"):
                odd[spec.name] = values.astype(spec.dtype)
        yield inputs | odd


def traced_lengths(low: int, high: int) -> list[int]:
    """Returns a few short lengths, each of which `PaddingTest` has run."""
    return sorted({min(low + extra, high) for extra in (0, 7, 31)})


def _length_pairs(low: int, high: int) -> list[tuple[int, int]]:
    """Returns odd and even lengths, padded by a little and by a lot."""
    high = min(high, max(_LONGEST_TRIED, 2 * low))
    pairs = ((low + 4, low + 7), (low, low + 1), (low + 11, low + 31), (high // 2 + 1, high))
    clamped = ((max(low, min(short, high - 1)), min(long, high)) for short, long in pairs)
    return list(dict.fromkeys(clamped))


def _pad(inputs: Arrays, axes: dict[str, int], fills: dict[str, float], length: int) -> Arrays:
    padded = dict(inputs)
    for name, axis in axes.items():
        shape = list(inputs[name].shape)
        shape[axis] = length - shape[axis]
        filler = np.full(shape, fills[name]).astype(inputs[name].dtype)
        padded[name] = np.concatenate([inputs[name], filler], axis)
    return padded
