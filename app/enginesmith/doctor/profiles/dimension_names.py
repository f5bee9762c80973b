"""Which names of dimensions can be believed: axes that share one must be equal in a request."""

from collections import defaultdict
from collections.abc import Sequence

from enginesmith.doctor.profiles.planning import PlannedProfile
from enginesmith.doctor.profiles.prober import Prober
from enginesmith.doctor.profiles.space import Sizes, resized

# What exporters and people write for "any size".
_PLACEHOLDERS = {"?", "*", "-1", "none", "null", "unk", "unknown", "dyn", "dynamic"}
_MAX_PROBES = 8


def misleading_axes(
    prober: Prober, base: Sizes | None, profiles: Sequence[PlannedProfile]
) -> list[tuple[str, int]]:
    """The input axes that share a name with others, yet need not have their size."""
    axes = prober.space.axes
    groups = defaultdict(list)
    for place, axis in enumerate(axes):
        if axis.name:
            groups[axis.name].append(place)
    misleading: list[int] = []
    probes = 0
    for name, places in groups.items():
        if len(places) == 1:
            continue
        if name.strip().lower() in _PLACEHOLDERS or any(
            len({profile.spans[place] for place in places}) > 1 for profile in profiles
        ):
            misleading += places
        elif base is not None and any(axes[place].index for place in places):
            for place in places[: _MAX_PROBES - probes]:
                probes += 1
                sizes = (base[place] // 2, base[place] * 2)
                if all(prober.works(resized(base, [place], size)) for size in sizes if size > 1):
                    misleading.append(place)
    return [(axes[place].input, axes[place].index) for place in misleading]
