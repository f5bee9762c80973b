"""Shows that a rewritten graph gives the original's answers."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from enginesmith.backends.interface import RunError
from enginesmith.backends.messages import without_noise
from enginesmith.core.tensors import Arrays
from enginesmith.doctor.profiles.planning import PlannedProfile
from enginesmith.doctor.profiles.prober import Prober
from enginesmith.doctor.profiles.space import Sizes, resized
from enginesmith.doctor.proofs.reference import Exhausted
from enginesmith.verification.cases import Case
from enginesmith.verification.comparison import Comparer, Rule

_SEEDS = (1, 2)
_MAX_SHAPES = 6
# A proof may be asked for many times, so its shapes are smaller than those of verification.
_COST_CAP = 2**20
_SHRINK_FACTOR = 64


def proof_shapes(
    prober: Prober, base: Sizes, profiles: Sequence[PlannedProfile], cap: int
) -> list[Sizes]:
    """Returns `base`, an odd batch where a profile has one, and the profiles' corners."""
    space, shapes = prober.space, [base]
    for planned in profiles:
        if space.batch:
            low, _, high = planned.spans[space.batch[0]]
            shapes.append(resized(base, space.batch, min(max(low, 3), high)))
        shapes += planned.cases(space, min(cap, _COST_CAP))
    return list(itertools.islice(filter(prober.works, dict.fromkeys(shapes)), _MAX_SHAPES))


def prove_equal(
    prober: Prober,
    model: Path,
    shapes: Sequence[Sizes],
    rules: Mapping[str, Rule],
    tolerance: float,
) -> str | None:
    """Returns None if `model` matches at each of `shapes`, and on more seeds at the first.

    Else it says why not.
    """
    if any(rule.kind == "random" for rule in rules.values()):
        return "the model draws random numbers, so two runs cannot be compared."
    try:
        cases = [*map(prober.case, shapes), *_reseeded(prober, shapes[0])]
    except RunError as error:
        return f"the original cannot be run: {without_noise(str(error))}"
    pairs = []
    for case, sizes in zip(
        cases, itertools.chain(shapes, itertools.repeat(shapes[0])), strict=False
    ):
        try:
            case, outputs = _run_what_fits(prober, model, case, sizes, shapes[0])
        except RunError as error:
            return f"the rewritten graph cannot be run: {without_noise(str(error))}"
        # Clients get the original's types, whatever the rewrite has at its edges.
        cast = {n: a.astype(case.outputs[n].dtype) for n, a in outputs.items() if n in rules}
        pairs.append(case.against(cast))
    flaw = Comparer(rules, tolerance, [case.outputs for case in cases]).first_flaw(pairs)
    return flaw and f"{flaw}."


def _run_what_fits(
    prober: Prober, model: Path, case: Case, sizes: Sizes, floor: Sizes
) -> tuple[Case, Arrays]:
    """Runs `model` on the case or, if that takes too much, on a smaller one, down to `floor`.

    A rewrite may need far more memory than the operator that it spells out, as attention does.
    """
    try:
        return case, prober.reference.run(model, case.inputs)
    except Exhausted:
        smaller = prober.space.shrink(sizes, floor, prober.space.cost(sizes) // _SHRINK_FACTOR)
        if smaller == sizes or not prober.works(smaller):
            raise
    return _run_what_fits(prober, model, prober.case(smaller), smaller, floor)


def _reseeded(prober: Prober, sizes: Sizes) -> Iterator[Case]:
    for seed in _SEEDS:
        # A sample of one row would give the same case for every seed.
        inputs = prober.inputs(sizes, seed, generated=seed == _SEEDS[-1])
        with contextlib.suppress(RunError):  # The model may not take these values.
            yield Case(inputs, prober.reference.run(prober.model, inputs, prober.rows))
