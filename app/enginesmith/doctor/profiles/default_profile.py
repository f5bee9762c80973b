"""Chooses the sizes that a user left open, by trying them on the model."""

import time
from collections.abc import Iterable, Iterator, Sequence

from enginesmith.backends.interface import RunError
from enginesmith.doctor.profiles.inputs import STYLES, Style
from enginesmith.doctor.profiles.prober import COST_CAP, Prober
from enginesmith.doctor.profiles.space import Role, Sizes, Space, Span, Spans, resized
from enginesmith.doctor.profiles.stated_profiles import Stated
from enginesmith.doctor.proofs.reference import Exhausted, TimedOut

BATCH: Span = (1, 8, 32)

_SEARCH_SECONDS = 120
_MAX_CRASHES = 3
# Lengths and picture sides to try together, the usual ones first.
_GUESSES = [(128, 224), (64, 256), (32, 64), (16, 512), (8, 640), (4, 32), (2, 384)]
_GUESSES += [(16_000, 299), (3000, 518), (512, 1024), (256, 28)]
_BAKED_BATCHES = (2, 4, 8, 3, 16, 32, 10, 64)
_LOWEST: dict[Role, Sequence[int]] = {
    "length": (1, 2, 4, 8, 16, 32, 64, 512, 1024),
    "spatial": (8, 16, 32, 64, 128),
    "channel": (1,),
}
_HIGHEST_LENGTH = 512
_HIGHEST_SIDES = (640, 512, 448, 256, 128)
_UNCHECKED_LOWEST: dict[Role, int] = {"batch": 1, "length": 1, "spatial": 32}


def guess(space: Space, stated: Stated, length: int = 128, side: int = 224) -> Sizes:
    """Stated sizes at their opt, and the smallest batch."""
    usual = {"batch": 1, "length": length, "spatial": side, "channel": 3, "past": 0, "value": 8}
    batch = next((span[0] for place in space.batch if (span := stated[place])), 1)
    sizes = tuple(
        span[1] if span else axis.required or usual[axis.role]
        for axis, span in zip(space.axes, stated, strict=True)
    )
    sizes = resized(sizes, space.batch, max(batch, 1))
    floor = tuple(span[0] if span else size for size, span in zip(sizes, stated, strict=True))
    return space.shrink(sizes, floor, COST_CAP)


def find_base(prober: Prober, stated: Iterable[Stated], hints: Sequence[int]) -> Sizes:
    """Sizes that the model runs, and a style of inputs for it. Raises the first RunError."""
    deadline = time.monotonic() + _SEARCH_SECONDS
    failures: list[RunError] = []
    for sizes, style in dict.fromkeys(_trials(prober, list(stated), hints)):
        prober.style = style
        failure = prober.failure(sizes)
        if failure is None:
            _avoid_bad_values(prober, sizes)
            return sizes
        failures.append(failure)
        crashes = sum(isinstance(one, Exhausted) for one in failures)
        if isinstance(failure, TimedOut) or crashes >= _MAX_CRASHES or time.monotonic() > deadline:
            break
    prober.style = STYLES[0]
    raise failures[0]


def choose_spans(prober: Prober, stated: Stated, base: Sizes, far: bool = False) -> Spans:
    """With `far`, looks well past the usual length for the model's own limit."""
    space = prober.space
    anchor = tuple(
        size if span is None or place in space.batch else span[1]
        for place, (size, span) in enumerate(zip(base, stated, strict=True))
    )
    anchor = anchor if space.cost(anchor) <= COST_CAP and prober.works(anchor) else base
    low, high = anchor, anchor
    for role, lowest in _LOWEST.items():
        places = [place for place in space.of_role(role) if stated[place] is None]
        if places:
            low = _lowest(prober, low, places, lowest)
            high = _highest(prober, high, places, role, far)
    spans = [span or trio for span, *trio in zip(stated, low, anchor, high, strict=True)]
    if places := [place for place in space.batch if stated[place] is None]:
        batch = _batch_span(prober, low, places)
        spans = [batch if place in places else span for place, span in enumerate(spans)]
    return tuple((span[0], span[1], span[2]) for span in spans)


def unchecked_spans(space: Space, stated: Stated) -> Spans:
    """For a model that ONNX Runtime cannot run."""
    highest = {"batch": BATCH[2], "length": _HIGHEST_LENGTH, "spatial": _HIGHEST_SIDES[0]}
    best = resized(guess(space, stated), space.batch, BATCH[1])
    return tuple(
        span or (_UNCHECKED_LOWEST.get(axis.role, size), size, highest.get(axis.role, size))
        for axis, span, size in zip(space.axes, stated, best, strict=True)
    )


def _trials(
    prober: Prober, stated: list[Stated], hints: Sequence[int]
) -> Iterator[tuple[Sizes, Style]]:
    space = prober.space
    unstated = (None,) * len(space.axes)
    likely = [guess(space, one) for one in (*stated, unstated)]
    if prober.sample is not None:
        likely.insert(0, resized(space.sizes_of(prober.sample), space.batch, 1))
    pairs = (*_GUESSES, *((hint, hint) for hint in (*hints, 1)))
    others = [guess(space, one, *pair) for one in (stated[0], unstated) for pair in pairs]
    shapes = [sizes for sizes in (*likely, *others) if space.cost(sizes) <= COST_CAP] or likely
    styles = STYLES[:1] if prober.sample is not None else STYLES
    # Other values come before other shapes, so that a stated profile is not blamed for them.
    yield from ((shapes[0], style) for style in styles)
    yield from ((resized(shapes[0], space.batch, n), styles[0]) for n in _BAKED_BATCHES)
    yield from ((sizes, style) for style in styles for sizes in shapes)
    yield from ((resized(s, space.batch, n), styles[0]) for n in _BAKED_BATCHES[:3] for s in shapes)


def _avoid_bad_values(prober: Prober, sizes: Sizes) -> None:
    if prober.style != "wide" or prober.sample is not None:
        return
    if not (prober.is_sound(sizes) and prober.takes_any_integers(sizes)):
        prober.style = "positive"
        if not prober.is_sound(sizes):
            prober.style = "wide"


def _lowest(prober: Prober, start: Sizes, places: list[int], sizes: Sequence[int]) -> Sizes:
    for size in sizes:
        if size >= min(start[place] for place in places):
            break
        # An axis of 1 broadcasts, so it can work where no other size does.
        if prober.is_sound(resized(start, places, size)) and (
            size > 1 or prober.works(resized(start, places, 2))
        ):
            return resized(start, places, size)
    return start


def _highest(prober: Prober, start: Sizes, places: list[int], role: Role, far: bool) -> Sizes:
    largest = max(start[place] for place in places)
    if role == "spatial":
        larger = (resized(start, places, side) for side in _HIGHEST_SIDES if side > largest)
        affordable = (sizes for sizes in larger if prober.space.cost(sizes) <= COST_CAP)
        return next(filter(prober.works, affordable), start)
    if role == "length":
        usual = _HIGHEST_LENGTH if largest <= _HIGHEST_LENGTH else 4 * largest
        for length in (usual, 2 * usual, 4 * usual) if far else (usual,):
            target = resized(start, places, length)
            if prober.space.cost(target) > COST_CAP:
                break
            if (start := prober.furthest(start, target)) != target:
                break
    return start


def _batch_span(prober: Prober, start: Sizes, places: list[int]) -> Span:
    """A model that runs one batch size only still gets the usual span: a repair may free it."""
    pair, most = (resized(start, places, size) for size in (2, BATCH[2]))
    if start[places[0]] == 1 and prober.space.cost(most) <= COST_CAP and prober.works(pair):
        if isinstance(prober.failure(most), Exhausted):
            return BATCH  # That says how fast this CPU is, not what the model takes.
        highest = prober.furthest(pair, most)[places[0]]
        return 1, min(BATCH[1], highest), highest
    return BATCH
