"""Finds which free axes are one dimension, named or not, by changing them apart and together."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from enginesmith.doctor.profiles.caches import find_total, with_short_past
from enginesmith.doctor.profiles.prober import Prober
from enginesmith.doctor.profiles.space import Role, Sizes, Space, resized

# Sizes at which a run costs little. None is 1, which broadcasts against anything.
_SMALL: dict[Role, Sequence[int]] = {"length": (16,), "spatial": (64, 56)}
_SIZED: tuple[Role, ...] = ("length", "spatial", "channel")
# More axes than this are tried in groups, by name or by place.
_TRIED_ALONE = 8


def find_dimensions(prober: Prober, base: Sizes, is_batch: Callable[[Sizes], bool]) -> Sizes:
    """Leaves them in the prober's space, and gives small sizes that the model runs.

    `is_batch` tells whether rows are independent along the axes that have that role just then.
    """
    space = prober.space
    _part_leading_axes(prober, base)
    lengths = _blocks(space, space.of_role("length"))
    base = with_short_past(prober, base, lengths)
    # Until a mask's rule is known, its length is right only as it is, or with no past.
    has_past = any(base[place] for place in space.of_role("past"))
    find_total(prober, base if has_past else _small_sizes(prober, base), lengths)
    small = _small_sizes(prober, base)
    groups = [space.batch, space.of_role("past"), space.of_role("total")]
    for role in (*_SIZED, "required"):
        for size in dict.fromkeys(small[place] for place in space.of_role(role)):
            alike = [place for place in space.of_role(role) if small[place] == size]
            groups += [alike] if role == "required" else _partition(prober, small, alike)
    derived: dict[str | None, list[int]] = {}
    for place in space.of_role("derived"):
        derived.setdefault(space.axes[place].name, []).append(place)
    numbers = {place: min(group) for group in (*groups, *derived.values()) for place in group}
    broadcasting = tuple(
        place
        for group in groups[3:]
        if 1 < len(group) <= _TRIED_ALONE and len({str(space.axes[one]) for one in group}) > 1
        for place in group
        if prober.works(resized(small, [place], 1))
    )
    dimensions = tuple(numbers.get(place, place) for place in range(len(base)))
    space.adopt(replace(space.structure, dimensions=dimensions, broadcasting=broadcasting))
    return _find_batch(prober, small, is_batch)


def _part_leading_axes(prober: Prober, base: Sizes) -> None:
    """Takes other first axes out of the batch.

    A first axis that need not match the others, such as a number of boxes, is no batch.
    """
    space = prober.space
    if prober.rows or len({space.axes[p].telling_name or p for p in space.batch}) < 2:
        return
    four = resized(base, space.batch, 4)
    if not prober.works(four):
        return
    ranks = {spec.name: len(spec.shape) for spec in space.specs}

    def likeness(group: list[int]) -> tuple[bool, int]:
        axes = [space.axes[place] for place in group]
        return any(map(_is_named_batch, map(str, axes))), max(ranks[axis.input] for axis in axes)

    kept = max(_partition(prober, four, space.batch), key=likeness)
    space.give_role([place for place in space.batch if place not in kept], "length")


def _small_sizes(prober: Prober, base: Sizes) -> Sizes:
    space, sizes = prober.space, base
    accepts = prober.is_sound if prober.is_sound(base) else prober.works
    for role, choices in _SMALL.items():
        smaller = (space.moved(sizes, space.of_role(role), size) for size in choices)
        sizes = next(filter(accepts, smaller), sizes)
    return sizes


def _partition(prober: Prober, sizes: Sizes, places: list[int]) -> list[list[int]]:
    """Splits axes that all have one size into the groups that can take another on their own."""
    space, size = prober.space, sizes[places[0]]
    blocks = _blocks(space, places)
    if len(blocks) == 1:
        return blocks

    def takes(group: Sequence[int], other: int) -> bool:
        return other > 1 and prober.works(space.moved(sizes, group, other))

    # Both ways, as a mask may be cut to fit, but not lengthened.
    others = [other for other in (size * 2, size // 2) if takes(places, other)]
    others = others or [other for other in (size + 1, size - 1) if takes(places, other)]
    if not others:
        return blocks
    groups: list[list[int]] = []
    for count in (1, 2, 3):
        for chosen in itertools.combinations(blocks[:_TRIED_ALONE], count):
            group = [place for block in chosen for place in block]
            is_left = all(block in blocks for block in chosen) and 2 * count <= len(blocks)
            if is_left and all(takes(group, other) for other in others):
                groups.append(group)
                blocks = [block for block in blocks if block not in chosen]
    return [*groups, [place for block in blocks for place in block]]


def _blocks(space: Space, places: list[int]) -> list[list[int]]:
    ranks = {spec.name: len(spec.shape) for spec in space.specs}
    blocks: dict[object, list[int]] = {}
    for place in places:
        axis = space.axes[place]
        kind = axis.telling_name or (ranks[axis.input], axis.index)
        blocks.setdefault(place if len(places) <= _TRIED_ALONE else kind, []).append(place)
    return list(blocks.values())


def _find_batch(prober: Prober, small: Sizes, is_batch: Callable[[Sizes], bool]) -> Sizes:
    """Finds the batch on another axis.

    Recurrent models, and PyTorch's transformers, put the length first and the batch second.
    """
    space, before = prober.space, prober.space.structure
    free = {axis.input for axis in space.axes}
    leading = {spec.name: spec.shape[:1] for spec in space.specs}
    first = space.batch
    if prober.rows or any(_is_named_batch(str(space.axes[place])) for place in first):
        return small
    for group in space.dimensions("length"):
        axes = [space.axes[place] for place in group]
        # [1, ?] is a fixed batch of one, and then a length.
        is_second = axes[0].index == 1 and (bool(first) or leading[axes[0].input] != (1,))
        if {axis.input for axis in axes} != free or not is_second:
            continue
        if first and is_batch(small):
            break
        turned = resized(resized(small, first, small[group[0]]), group, 1)
        space.give_role(first, "length")
        space.give_role(group, "batch")
        if prober.works(turned) and is_batch(turned):
            return turned
        space.adopt(before)
    return small


def _is_named_batch(name: str) -> bool:
    return "batch" in name.lower()
