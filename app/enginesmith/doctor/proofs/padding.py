"""Shows that lengthening a request with the given fills leaves its answer unchanged."""

from collections.abc import Mapping, Sequence

import numpy as np

from enginesmith.backends.interface import RunError
from enginesmith.backends.messages import without_noise
from enginesmith.core.signature import Padding
from enginesmith.core.tensors import Arrays, TensorSpec, is_float
from enginesmith.doctor.profiles.inputs import is_mask
from enginesmith.doctor.profiles.prober import Prober
from enginesmith.doctor.profiles.space import Sizes, Space, Spans, resized
from enginesmith.doctor.proofs.rows import Run
from enginesmith.doctor.refusal import Refusal, listed, refusal
from enginesmith.verification.comparison import Comparer, Rule

_LONGEST_TRIED = 256


def length_axes(space: Space, fills: Mapping[str, float], profiles: Sequence[Spans]) -> list[int]:
    """The axes that hold the length: one in each padded input, and any others like them."""
    specs = {spec.name: spec for spec in space.specs}
    if unknown := [name for name in fills if name not in specs]:
        message = f"The option pad names {listed(unknown)}, but the inputs are {listed(specs)}."
        raise refusal("unknown_input", message, "Use the model's own input names.")
    varying = [
        place
        for place, axis in enumerate(space.axes)
        if axis.index and any(spans[place][0] != spans[place][2] for spans in profiles)
    ]
    places = []
    for name, fill in fills.items():
        _check_fill(specs[name], fill)
        own = [place for place in varying if space.axes[place].input == name]
        if len(own) != 1:
            raise refusal(
                "padding_impossible",
                f"Padding needs exactly one axis after the batch whose size varies, and input "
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


class PaddingTest:
    def __init__(self, run: Run, prober: Prober, rules: Mapping[str, Rule], tolerance: float):
        self._run = run
        self._prober = prober
        self._rules = rules
        self._tolerance = tolerance

    def prove(
        self, given: Mapping[str, float], places: list[int], sizes: Sizes, low: int, high: int
    ) -> Padding:
        """Tries lengths from `low` to `high`. An input with no fill in `given` gets 0."""
        space = self._prober.space
        places = places + self._tied_axes(places, sizes, low, high)
        axes = {space.axes[place].input: space.axes[place].index for place in places}
        fills = {name: given.get(name, 0.0) for name in axes}
        cuts: dict[str, tuple[int, ...]] = {}
        for seed, (short, long) in enumerate(_length_pairs(low, high)):
            inputs = self._prober.inputs(resized(sizes, places, short), seed)
            try:
                plain, padded = self._run(inputs), self._run(_pad(inputs, axes, fills, long))
            except RunError as error:
                problem = f"the model fails: {without_noise(str(error))}"
                raise self._unsafe(fills, given, short, long, problem) from None
            cut = {}
            for name in self._rules:
                pairs = zip(plain[name].shape, padded[name].shape, strict=False)
                found = tuple(axis for axis, pair in enumerate(pairs) if pair == (short, long))
                kept = cuts.setdefault(name, found)
                index = (slice(short if a in kept else None) for a in range(padded[name].ndim))
                cut[name] = padded[name][tuple(index)]
            expected = {name: plain[name] for name in self._rules}
            comparer = Comparer(self._rules, self._tolerance, [expected])
            if flaw := comparer.first_flaw([(expected, cut)]):
                raise self._unsafe(fills, given, short, long, flaw)
        return Padding(fills, axes, cuts)

    def _tied_axes(self, places: list[int], sizes: Sizes, low: int, high: int) -> list[int]:
        """Exporters may give the one length another name in each input."""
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
    if not fits or (spec.bounds and not spec.bounds[0] <= fill <= spec.bounds[1]):
        valid = f" from 0 to {spec.bounds[1]}" if spec.bounds else ""
        message = f"The fill {fill:g} is not valid for '{spec.name}': it takes {spec.dtype}{valid}."
        raise refusal("padding_impossible", message, "Choose a valid fill.", input=spec.name)


def _length_pairs(low: int, high: int) -> list[tuple[int, int]]:
    """Odd and even lengths, padded by a little and by a lot."""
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
