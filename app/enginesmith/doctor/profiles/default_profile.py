"""Chooses the sizes that a user left open. Each end of a range is a size that the model ran."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from enginesmith.doctor.profiles.base_sizes import guess
from enginesmith.doctor.profiles.inputs import is_latent, is_sound_wave
from enginesmith.doctor.profiles.limits import DimensionProbe, Flaws, Limits
from enginesmith.doctor.profiles.prober import COST_CAP, Prober, TooMuchWork
from enginesmith.doctor.profiles.space import Role, Sizes, Space, Span, Spans, corners, resized
from enginesmith.doctor.profiles.stated_profiles import Stated
from enginesmith.doctor.proofs.reference import Exhausted

BATCH: Span = (1, 8, 32)
# A batch of small rows may be larger, while its run stays light: a few milliseconds on one core,
# with few bytes of inputs and outputs. To split such a batch would cost more than to run it.
_MOST_SMALL_ROWS = 2048
_LIGHT_WORK, _LIGHT_BYTES = 2**27, 2**20

_OPEN: tuple[Role, ...] = ("length", "spatial", "channel", "past")
_TOKENS, _FRAMES, _SOUND_SAMPLES, _PAST, _SIDE = 512, 4096, 30 * 16_000, 1024, 1280
_LATENT_SIDE = 192
_USUAL_PAST = 128
_UNCHECKED: dict[Role, tuple[int, int]] = {
    "batch": (1, BATCH[2]),
    "length": (1, _TOKENS),
    "spatial": (32, 640),
    "past": (0, _TOKENS),
}


@dataclass(frozen=True)
class Choice:
    spans: Spans
    # The places at which the model refused a larger size, or may do so.
    capped: Collection[int] = ()
    # For a profile beside the one that was asked for.
    name: str | None = None


class SizeChooser:
    def __init__(
        self,
        prober: Prober,
        base: Sizes,
        small: Sizes,
        tables: Sequence[int],
        flaws: Flaws,
    ) -> None:
        """Finds each dimension's step at once, and its limits when a profile leaves it open."""
        self._prober, self._space = prober, prober.space
        self._base, self._small, self._tables = base, small, tables
        self._flaws = flaws
        # A range ends lower than it might, as larger sizes were too much work to try.
        self.is_cut_short = False
        self._probes = {
            places[0]: DimensionProbe(prober, self._start(places), places, flaws)
            for places in self._space.dimensions(*_OPEN)
        }
        steps = list(self._space.structure.steps)
        for places in self._space.dimensions("length", "spatial"):
            step = self._probes[places[0]].step()
            for place in places:
                steps[place] = 1 if base[place] % step else step
        self._space.adopt(replace(self._space.structure, steps=tuple(steps)))

    def choose(self, stated: Stated) -> list[Choice]:
        """Chooses one range for each axis.

        Where a past and new tokens share one limit, no single range holds both a long past and a
        long prompt, so each of those follows with its own.
        """
        space, base = self._space, self._base
        spans = [span or (size, size, size) for span, size in zip(stated, base, strict=True)]
        opened = [places for places in space.dimensions(*_OPEN) if stated[places[0]] is None]
        capped = set()
        for places in opened:
            limits, size = self._limits(places[0]), base[places[0]]
            low, high = min(limits.low, size), max(limits.high, size)
            best = _USUAL_PAST if space.axes[places[0]].role == "past" else size
            if self._is_new(places[0]) or space.axes[places[0]].role == "past":
                best = min(best, high // 4 if limits.is_capped else high)  # They share one limit.
            capped |= set(places) if limits.is_capped else set()
            self.is_cut_short |= limits.is_cut_short
            for place in places:
                spans[place] = (low, max(best, low), high)
        apart = summed(space, stated, tuple(spans))
        together = self._together(stated, apart, [place for one in opened for place in one])
        choices: dict[str | None, Spans] = {None: together}
        if space.structure.total and together != apart and capped:
            new, pasts = (
                [p for p in space.of_role("length") if self._is_new(p)],
                space.of_role("past"),
            )
            kinds = (("decode", new, pasts), ("prefill", pasts, new))
            for name, short, long in kinds if new else ():
                spans = [apart[p] if p in long else span for p, span in enumerate(together)]
                spans = [(span[0],) * 3 if p in short else span for p, span in enumerate(spans)]
                if all(stated[place] is None for place in (*short, *long)):
                    choices[name] = summed(space, stated, tuple(spans))
        if own := self._for_sample(stated, list(choices.values())):
            choices["sample"] = own
        capped |= {p for p in space.of_role("total") if capped & {*space.of_role("past", "length")}}
        return [
            Choice(summed(space, stated, self._with_batch(stated, spans)), capped, name)
            for name, spans in choices.items()
        ]

    def _for_sample(self, stated: Stated, choices: list[Spans]) -> Spans | None:
        """Returns ranges that reach a sample whose past and new tokens fit no other choice."""
        space, base = self._space, self._base
        shared = [p for p in space.of_role("past", "length") if self._is_new(p) and not stated[p]]
        if self._prober.sample is None or any(
            all(spans[p][0] <= base[p] <= spans[p][2] for p in shared) for spans in choices
        ):
            return None
        pairs = enumerate(zip(choices[0], base, strict=True))
        spans = tuple((span[0], size, size) if p in shared else span for p, (span, size) in pairs)
        return summed(space, stated, spans)

    def _start(self, places: list[int]) -> Sizes:
        """Returns the sizes to start a search from. A past is longest beside one new token."""
        space, small = self._space, self._small
        new = [place for place in space.of_role("length") if self._is_new(place)]
        single = space.moved(small, new, 1)
        return single if places == space.of_role("past") and self._prober.works(single) else small

    def _is_new(self, place: int) -> bool:
        total, dimensions = self._space.structure.total, self._space.structure.dimensions
        return total is not None and dimensions[place] in [dimensions[p] for p in total.parts]

    def _limits(self, place: int) -> Limits:
        space = self._space
        axis, size = space.axes[place], self._small[place]
        specs = [
            spec
            for spec in space.specs
            for group in space.dimensions(axis.role)
            if place in group and any(space.axes[one].input == spec.name for one in group)
        ]
        length = _FRAMES if any(spec.dtype.kind == "f" for spec in specs) else _TOKENS
        length = _SOUND_SAMPLES if any(map(is_sound_wave, specs)) else length
        length = _TOKENS if any(spec.bounds for spec in specs) else length
        usual = {"length": length, "past": _PAST, "spatial": _SIDE}.get(axis.role, size)
        usual = _LATENT_SIDE if is_latent(space, axis) else usual
        step = space.structure.steps[place]
        floor = 0 if axis.role == "past" else step
        tables = self._tables if axis.role in ("length", "past") else ()
        return self._probes[place].limits(step, floor, usual, tables)

    def _together(self, stated: Stated, spans: Spans, opened: list[int]) -> Spans:
        """Moves the ends of `opened`, which were found apart, inwards until they also run
        together."""
        space, small = self._space, self._small
        low, best, high = corners(spans)
        if not self._prober.is_sound(self._among(low, opened)) and self._prober.is_sound(small):
            low = tuple(min(small[p], best[p]) if p in opened else s for p, s in enumerate(low))
        low = self._with_larger_sides(low, best, opened)
        # A limit that the past and the new tokens share must not shorten an encoder's length.
        shared = [p for p in opened if self._is_new(p) or space.axes[p].role == "past"]
        others = [place for place in opened if place not in shared]
        for moving, tried in ((shared, shared), (others, opened), (opened, opened)):
            while moving and not self._runs(self._among(high, tried)):
                lower = tuple(
                    space.halved(high, p, best[p]) if p in moving else s for p, s in enumerate(high)
                )
                if lower == high:
                    break
                high = lower
        return summed(space, stated, tuple(zip(low, best, high, strict=True)))

    def _with_larger_sides(self, low: Sizes, best: Sizes, opened: list[int]) -> Sizes:
        """Doubles the shortest sides while they have a flaw that shows only if all are short."""
        sides = [place for place in self._space.of_role("spatial") if place in opened]
        larger = low
        while sides and self._prober.works(tried := self._among(larger, opened)):
            if self._flaws(tried) <= self._flaws(self._small):
                return larger
            if all(larger[place] == best[place] for place in sides):
                break
            larger = tuple(min(2 * s, best[p]) if p in sides else s for p, s in enumerate(larger))
        return low

    def _among(self, sizes: Sizes, places: Collection[int]) -> Sizes:
        """Returns `sizes` at these places, and small sizes at all others."""
        pairs = enumerate(zip(sizes, self._small, strict=True))
        return self._space.summed(
            tuple(size if p in places else small for p, (size, small) in pairs)
        )

    def _runs(self, sizes: Sizes) -> bool:
        if not self._prober.is_modest(sizes):
            return False
        failure = self._prober.failure(sizes)
        self.is_cut_short |= isinstance(failure, TooMuchWork)
        return failure is None

    def _with_batch(self, stated: Stated, spans: Spans) -> Spans:
        """Adds the batch's span.

        A model that runs one batch size only still gets the usual span: a repair may free it.
        """
        prober, batch = self._prober, BATCH
        if not (places := [place for place in self._space.batch if stated[place] is None]):
            return spans
        lows = zip(corners(spans)[0], self._small, stated, strict=True)
        start = self._space.summed(tuple(small if span else low for low, small, span in lows))
        pair, most = (resized(start, places, size) for size in (2, BATCH[2]))
        is_cheap = self._space.cost(most) <= COST_CAP
        # A batch that is too much work to try says nothing of what the model takes.
        if is_cheap and prober.works(pair) and not isinstance(prober.failure(most), Exhausted):
            highest = prober.furthest(pair, most)[places[0]]
            if highest == BATCH[2] and self._has_plain_rows():
                highest = self._most_small_rows(most, places)
            if self._base[places[0]] == 1 or highest > 2:
                batch = (1, min(BATCH[1], highest), highest)
        return tuple(batch if place in places else span for place, span in enumerate(spans))

    def _has_plain_rows(self) -> bool:
        """Tells whether every row has one size, and holds no picture or text."""
        space = self._space
        return all(axis.role in ("batch", "required") for axis in space.axes) and all(
            len(spec.shape) < 4 and spec.datatype != "BYTES" for spec in space.specs
        )

    def _most_small_rows(self, usual: Sizes, places: list[int]) -> int:
        """Doubles the batch of `usual`, which the model runs, while a run stays light."""
        prober, estimator, rows = self._prober, self._prober.estimator, BATCH[2]
        row_bytes = prober.case(usual).nbytes / rows
        while (
            estimator
            and rows < _MOST_SMALL_ROWS
            and 2 * rows * row_bytes <= _LIGHT_BYTES
            and 2 * estimator.work(resized(usual, places, rows)) <= _LIGHT_WORK
        ):
            rows *= 2
        most = resized(usual, places, rows)
        is_light = estimator and rows > BATCH[2] and estimator.shows_all_work(most)
        return rows if is_light and prober.works(most) else BATCH[2]


def summed(space: Space, stated: Stated, spans: Spans) -> Spans:
    """Works out the totals and derived sizes that are not stated."""
    sums = zip(*map(space.summed, corners(spans)), strict=True)
    return tuple(
        span if given else own for span, given, own in zip(spans, stated, sums, strict=True)
    )


def unchecked_spans(space: Space, stated: Stated) -> Spans:
    """Guesses the spans for a model that ONNX Runtime cannot run."""
    best = resized(guess(space, stated), space.batch, BATCH[1])
    ends = (
        _UNCHECKED.get(axis.role, (size, size)) for axis, size in zip(space.axes, best, strict=True)
    )
    spans = tuple(
        span or (low, size, high)
        for span, size, (low, high) in zip(stated, best, ends, strict=True)
    )
    return summed(space, stated, spans)
