"""Finds what goes with a decoder's cache: the axis of its new tokens, and a mask over both."""

from dataclasses import replace

import numpy as np

from enginesmith.backends.interface import RunError
from enginesmith.doctor.profiles.inputs import is_mask, with_other_branch
from enginesmith.doctor.profiles.prober import Prober
from enginesmith.doctor.profiles.space import Sizes, Space, Total, resized

_LONGER_PAST = 3
_MORE_TOKENS = 2


def with_short_past(prober: Prober, base: Sizes, blocks: list[list[int]]) -> Sizes:
    """Returns sizes that run and leave the past room to grow, as a sample's may not."""
    space = prober.space
    if not (pasts := space.of_role("past")) or not (past := base[pasts[0]]):
        return base
    counts = {1, *(base[block[0]] for block in blocks)}
    masks = [one for one in blocks if base[one[0]] - past in counts and _holds_masks(space, one)]
    shorter = (
        resized(resized(base, pasts, short), block, base[block[0]] - past + short if block else 0)
        for short in (0, 1)
        for block in (*masks, [], *(one for one in blocks if base[one[0]] > past))
        # A mask of one place broadcasts, which would hide that it must grow with the past.
        if not (block in masks and base[block[0]] - past + short == 1)
    )
    return next(filter(prober.works, shorter), base)


def empty_at_first(prober: Prober, base: Sizes) -> list[int]:
    """Finds the axes of an encoder's cache that a merged decoder's first step leaves empty."""
    space = prober.space
    places = [p for p in space.of_role("length") if space.axes[p].input.startswith("past")]
    if not (places and space.switches):
        return []
    inputs = with_other_branch(space, prober.inputs(resized(base, places, 0), 0))
    try:
        prober.reference.run(prober.model, inputs, prober.rows)
    except RunError:
        return []
    return places


def find_total(prober: Prober, base: Sizes, blocks: list[list[int]]) -> None:
    """Leaves the total in the prober's space. `blocks` are the lengths that may move alone."""
    space = prober.space
    if not (pasts := space.of_role("past")):
        return
    past = base[pasts[0]]
    longer = resized(base, pasts, past + _LONGER_PAST)
    blocks = sorted(blocks, key=lambda block: not _holds_masks(space, block))
    # Without a failure to mend, only a mask can be too short: some graphs pad it with no error.
    suspects = [b for b in blocks if _holds_masks(space, b) or not prober.works(longer)]
    covering = next((block for block in suspects if _must_cover(prober, longer, block)), [])
    others = [block for block in blocks if block != covering]
    if covering:
        new = base[covering[0]] - past
        longer = resized(longer, covering, base[covering[0]] + _LONGER_PAST)
        others = [block for block in others if base[block[0]] == new]
    tokens = {spec.name for spec in space.specs if spec.bounds}
    others.sort(key=lambda block: space.axes[block[0]].input not in tokens)
    # Token ids may have to move with positions or types, though not with an encoder's length.
    typed = [
        p for block in others for p in block if _is_integer(space, p) and not _is_mask(space, p)
    ]
    groups = [*others[:1], typed, *others[1:], [place for block in others for place in block]]
    added = next((one for one in groups if one and _is_new(prober, longer, one, covering)), None)
    if added:
        total = Total(tuple(covering), (pasts[0], added[0]))
    elif covering:
        total = Total(tuple(covering), (pasts[0],), new)
    else:
        return
    space.give_role(covering, "total")
    space.adopt(replace(space.structure, total=total))


def _must_cover(prober: Prober, longer: Sizes, block: list[int]) -> bool:
    """Tells whether the block can grow with the past, and the model goes wrong if it does not."""
    space, size = prober.space, longer[block[0]]
    grown = resized(longer, block, size + _LONGER_PAST)
    if not prober.works(grown):
        return False
    if not prober.works(longer):
        return True
    case = prober.case(grown)
    cut = dict(case.inputs)
    for axis in (space.axes[place] for place in block):
        cut[axis.input] = cut[axis.input].take(np.arange(size), axis.index)
    try:
        outputs = prober.reference.run(prober.model, cut, prober.rows)
    except RunError:
        return True
    return any(
        array.dtype.kind == "f"
        and array.shape == outputs[name].shape
        and not np.allclose(array, outputs[name], rtol=1e-3, atol=1e-4, equal_nan=True)
        for name, array in case.outputs.items()
    )


def _is_new(prober: Prober, longer: Sizes, group: list[int], covering: list[int]) -> bool:
    """Tells whether these axes count the tokens that a step adds to the cache."""
    count = longer[group[0]] + _MORE_TOKENS
    total = longer[prober.space.of_role("past")[0]] + count
    sizes = resized(resized(longer, group, count), covering, total)
    if not prober.works(sizes):
        return False
    return bool(covering) or any(total in one.shape for one in prober.case(sizes).outputs.values())


def _holds_masks(space: Space, block: list[int]) -> bool:
    return all(_is_mask(space, place) for place in block)


def _is_mask(space: Space, place: int) -> bool:
    return any(is_mask(spec) for spec in space.specs if spec.name == space.axes[place].input)


def _is_integer(space: Space, place: int) -> bool:
    name = space.axes[place].input
    return any(spec.dtype.kind in "iu" for spec in space.specs if spec.name == name)
