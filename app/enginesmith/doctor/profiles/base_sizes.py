"""Finds a first set of sizes that a model runs, and a style of inputs for it."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from enginesmith.backends.interface import RunError
from enginesmith.doctor.profiles.inputs import STYLES, Style, is_latent, is_mask
from enginesmith.doctor.profiles.prober import COST_CAP, Prober
from enginesmith.doctor.profiles.space import Axis, Sizes, Space, resized
from enginesmith.doctor.profiles.stated_profiles import Stated
from enginesmith.doctor.profiles.work import TRIAL_WORK, WorkEstimator
from enginesmith.doctor.proofs.reference import Exhausted, TimedOut

# A run that fails mostly does so early, so it is far less work than it is counted as.
_SEARCH_WORK = 16 * TRIAL_WORK
_FEWEST_TRIES = 24
# The first length to try where the model stretches it, and the usual one is too much work.
_SHORT = 16
_MAX_CRASHES = 3
# Costlier guesses wait until all the others have failed.
_QUICK = 2**19
# Lengths and picture sides to try together, the usual ones first.
_GUESSES = [(128, 224), (512, 48), (64, 256), (32, 64), (16, 512), (8, 640), (4, 32), (2, 384)]
_GUESSES += [(16_000, 299), (3000, 518), (1024, 1024), (256, 28), (120, 240)]
_BAKED_BATCHES = (2, 4, 8, 3, 16, 32, 10, 64)
# A line of text is low and wide.
_LINE_WIDTH = 320
_LATENT_SIDE = 64


def guess(space: Space, stated: Stated, length: int = 128, side: int | None = None) -> Sizes:
    """Guesses sizes that work: stated sizes at their opt, and the smallest batch."""
    usual = {"batch": 1, "spatial": side or 224, "channel": 3, "past": 0, "value": 8}

    def likely(axis: Axis) -> int:
        if side is None and is_latent(space, axis):
            return _LATENT_SIDE
        return axis.required or usual.get(axis.role, length)

    batch = next((span[0] for place in space.batch if (span := stated[place])), 1)
    sizes = tuple(
        span[1] if span else likely(axis) for axis, span in zip(space.axes, stated, strict=True)
    )
    sizes = resized(sizes, space.batch, max(batch, 1))
    floor = tuple(span[0] if span else size for size, span in zip(sizes, stated, strict=True))
    return space.shrink(sizes, floor, COST_CAP)


def find_base(
    prober: Prober, estimator: WorkEstimator, stated: Iterable[Stated], hints: Sequence[int]
) -> Sizes:
    """Raises the first RunError. It may find that an axis past the first is the batch."""
    space, profiles = prober.space, list(stated)
    states = _state_axes(space) if prober.rows is None else []
    usual = guess(space, profiles[0])
    is_heavy = estimator.depends_on_values and estimator.work(usual) > TRIAL_WORK
    pending = deque(dict.fromkeys(_candidates(prober, profiles, hints, is_heavy)))
    failures: list[RunError] = []
    spent = 0
    while pending:
        sizes, prober.style = pending.popleft()
        if states and _follow_the_batch(prober, sizes, states):
            space.give_role(states, "batch")
            sizes = resized(sizes, states, sizes[space.batch[0]])
        failure = prober.failure(sizes)
        if failure is None:
            _avoid_bad_values(prober, sizes)
            return space.with_derived(sizes)
        failures.append(failure)
        spent += estimator.work(usual) * space.cost(sizes) // space.cost(usual)
        crashes = sum(isinstance(one, Exhausted) for one in failures)
        if crashes >= _MAX_CRASHES or (spent > _SEARCH_WORK and len(failures) >= _FEWEST_TRIES):
            break
        if isinstance(failure, Exhausted) and estimator.depends_on_values and not prober.sample:
            # Its values may have asked for an endless run.
            pending.appendleft((sizes, "flat" if prober.style == "ones" else "ones"))
        elif isinstance(failure, TimedOut):
            break
    prober.style = STYLES[0]
    raise failures[0]


def _state_axes(space: Space) -> list[int]:
    """Returns the first free axis of each input that lacks the batch, as in a state [2, ?, 128]."""
    batched, firsts = space.batch_axes(), dict[str, int]()
    for place in space.of_role("length", "spatial", "channel") if batched else ():
        if space.axes[place].input not in batched:
            firsts.setdefault(space.axes[place].input, place)
    return list(firsts.values())


def _follow_the_batch(prober: Prober, sizes: Sizes, places: list[int]) -> bool:
    """Tells whether these axes must equal the batch.

    It is not tried at a batch of 1, which broadcasts against anything.
    """
    three = resized(sizes, [*prober.space.batch, *places], 3)
    return prober.works(three) and not prober.works(resized(three, places, 2))


def _candidates(
    prober: Prober, stated: list[Stated], hints: Sequence[int], is_heavy: bool
) -> Iterator[tuple[Sizes, Style]]:
    space = prober.space
    unstated = (None,) * len(space.axes)
    likely = [guess(space, one) for one in (*stated, unstated)]
    if is_heavy:
        likely.insert(0, guess(space, stated[0], _SHORT))
    others = [
        sizes
        for one in (stated[0], unstated)
        for pair in (*_GUESSES, *((hint, hint) for hint in (*hints, 1)))
        for sizes in _variants(space, one, *pair)
    ]
    shapes = [sizes for sizes in (*likely, *others) if space.cost(sizes) <= COST_CAP] or likely
    if prober.sample is not None:
        shapes.insert(0, resized(space.sizes_of(prober.sample), space.batch, 1))
    styles = STYLES[:1] if prober.sample is not None else STYLES
    baked = [resized(shapes[0], space.batch, rows) for rows in _BAKED_BATCHES]
    # Other values come before other shapes, so that a stated profile is not blamed for them.
    # They would take another branch of a graph that tests a value.
    yield from ((shapes[0], style) for style in styles[: 1 if space.switches else None])
    by_cost = sorted((*baked, *shapes), key=lambda sizes: space.cost(sizes) > _QUICK)
    yield from ((sizes, styles[0]) for sizes in by_cost)
    yield from ((sizes, style) for style in styles for sizes in shapes)
    yield from ((resized(s, space.batch, n), styles[0]) for n in _BAKED_BATCHES[:3] for s in shapes)


def _variants(space: Space, stated: Stated, length: int, side: int) -> Iterator[Sizes]:
    sizes = guess(space, stated, length, side)
    sides = [place for place in space.of_role("spatial") if stated[place] is None]
    if len(sides) == 2 and side in (32, 48):
        yield resized(sizes, sides[1:], _LINE_WIDTH)
    yield sizes
    if pasts := space.of_role("past"):
        # Some graphs cannot take an empty past. With a fixed step of one token, its mask is 2.
        masks = {spec.name for spec in space.specs if is_mask(spec)}
        totals = [place for place in space.of_role("length") if space.axes[place].input in masks]
        yield from (resized(resized(sizes, pasts, 1), totals, n) for n in (length + 1, 2))


def _avoid_bad_values(prober: Prober, sizes: Sizes) -> None:
    if prober.style != "wide" or prober.sample is not None:
        return
    if not (prober.is_sound(sizes) and prober.takes_any_integers(sizes)):
        prober.style = "positive"
        if not prober.is_sound(sizes):
            prober.style = "wide"
