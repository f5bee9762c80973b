"""Finds out what shapes a model accepts, by running the original."""

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from enginesmith.backends.interface import RunError
from enginesmith.core.tensors import Arrays, is_float
from enginesmith.doctor.profiles.inputs import (
    Style,
    at_integer_extremes,
    cut_from,
    generate,
)
from enginesmith.doctor.profiles.space import Sizes, Space
from enginesmith.doctor.profiles.work import TRIAL_WORK, WorkEstimator
from enginesmith.doctor.proofs.reference import Exhausted, FixedBatch, Reference
from enginesmith.verification.cases import Case

# In the units of `Space.cost`. A batch of 32 pictures of 224 x 224 fits, as do 4,096 tokens.
COST_CAP = 2**23
# For shapes that cannot shrink.
HARD_COST_CAP = 2**28
_KEPT_BYTES = 2**29
# The caches of all layers are large, but little work. This is past Whisper's 1,500 frames.
_CACHE_LENGTH = 2048
# A longer run is logged, so that a slow model's build is not silent for minutes.
SLOW_SECONDS = 3.0
# A large model may always be tried at this many times the work of its usual sizes.
_TIMES_THE_BASE = 5


class TooMuchWork(Exhausted):
    """The run was not begun, as the graph shows that it would take long."""


class Prober:
    def __init__(self, reference: Reference, model: Path, space: Space, sample: Arrays | None):
        self.reference = reference
        self.model = model
        self.space = space
        self.sample = sample
        self.style: Style = "wide"
        # Set when the original runs at one batch size only.
        self.rows: FixedBatch | None = None
        # Set while sizes are searched for. It bounds each run.
        self.estimator: WorkEstimator | None = None
        self._base: Sizes | None = None
        # A chosen range ends lower than it might, as larger sizes were too much work to try.
        self.was_cut_short = False
        self.log: Callable[[str], None] = lambda _: None
        self._results: dict[tuple[Sizes, int, Style, bool], Case | RunError] = {}
        self._kept_bytes = 0

    def use_sample(self, sample: Arrays) -> None:
        """Cuts all later inputs from `sample`. Sizes that were seen to fail stay so."""
        self.sample, self._kept_bytes = sample, 0
        self._results = {k: one for k, one in self._results.items() if isinstance(one, RunError)}

    def take_results(self, earlier: "Prober") -> None:
        """Takes over the runs of an earlier prober, if it gave the same model the same inputs."""
        ours, theirs = (
            (one.model, one.space.specs, one.space.valued, one.sample is None)
            for one in (self, earlier)
        )
        if ours == theirs:
            self._results, self._kept_bytes = earlier._results, earlier._kept_bytes

    def inputs(self, sizes: Sizes, seed: int, generated: bool = False) -> Arrays:
        if self.sample is None or generated:
            return generate(self.space, sizes, self.style, seed)
        return cut_from(self.sample, self.space, sizes, seed)

    def case(self, sizes: Sizes, seed: int = 0) -> Case:
        """Raises RunError."""
        sizes = self.space.with_derived(sizes)
        key = (sizes, seed, self.style, self.rows is None)
        if key not in self._results and not self.can_afford(sizes):
            raise TooMuchWork(f"{self.space.describe(sizes)} is too much work for a trial")
        result = self._results.get(key) or self._run(sizes, seed)
        if key not in self._results:
            self._results[key] = result
            self._kept_bytes += result.nbytes if isinstance(result, Case) else 0
            self._forget_largest()
        if isinstance(result, RunError):
            raise result
        return result

    def limit_work(self, base: Sizes) -> None:
        """Leaves out, from now on, the runs that are far more work than one at `base`."""
        self._base = base

    def end_search(self) -> None:
        """Lets every later run take the reference's own limit."""
        self.estimator = self._base = None

    def is_modest(self, sizes: Sizes) -> bool:
        """Tells whether the inputs are small enough for the end of a range that we choose."""
        has_short_caches = self.space.of_role("past") and max(sizes) <= _CACHE_LENGTH
        return self.space.cost(sizes) <= (HARD_COST_CAP if has_short_caches else 2 * COST_CAP)

    def can_afford(self, sizes: Sizes) -> bool:
        estimator, base = self.estimator, self._base
        if estimator is None or base is None or self.space.cost(sizes) <= self.space.cost(base):
            return True
        return estimator.work(sizes) <= max(TRIAL_WORK, _TIMES_THE_BASE * estimator.work(base))

    def failure(self, sizes: Sizes, seed: int = 0) -> RunError | None:
        try:
            self.case(sizes, seed)
        except RunError as error:
            return error
        return None

    def works(self, sizes: Sizes) -> bool:
        return self.space.cost(sizes) <= HARD_COST_CAP and self.failure(sizes) is None

    def is_refused(self, sizes: Sizes) -> bool:
        """Tells whether the model itself refuses these sizes."""
        error = self.failure(sizes)
        return error is not None and not isinstance(error, Exhausted)

    def is_sound(self, sizes: Sizes) -> bool:
        """Tells whether it runs, and gives numbers that are worth comparing."""
        return self.works(sizes) and not any(
            is_float(array.dtype) and np.isnan(array).any()
            for array in self.case(sizes).outputs.values()
        )

    def takes_any_integers(self, sizes: Sizes) -> bool:
        """Tells whether the model runs at its integers' extremes.

        A rare bad value, such as a divisor of 0, would else be blamed on a larger shape.
        """
        try:
            for inputs in at_integer_extremes(self.space, self.inputs(sizes, 0)):
                self.reference.run(self.model, inputs, self.rows)
        except RunError:
            return False
        return True

    def furthest(self, start: Sizes, target: Sizes) -> Sizes:
        """Finds the sizes nearest to `target` that work, on the way there from `start`, which
        does."""
        steps = max((abs(b - a) for a, b in zip(start, target, strict=True)), default=0)

        def at(step: int) -> Sizes:
            pairs = zip(start, target, strict=True)
            return self.space.summed(tuple(a + (b - a) * step // steps for a, b in pairs))

        if not steps or self.works(target):
            return target
        good, bad = 0, steps
        while bad - good > 1:
            middle = (good + bad) // 2
            good, bad = (middle, bad) if self.works(at(middle)) else (good, middle)
        return at(good)

    def _run(self, sizes: Sizes, seed: int) -> Case | RunError:
        if self.space.cost(sizes) > HARD_COST_CAP:
            return Exhausted(f"{self.space.describe(sizes)} is too large to run on a CPU")
        if any(sizes[rule.place] < 1 for rule in self.space.structure.derived):
            return RunError(f"{self.space.describe(sizes)} leaves a derived size with no elements")
        # The sample's values are real, so a long run on them is no runaway.
        estimator = self.estimator if self.sample is None else None
        limit = estimator.runaway_seconds(sizes) if estimator else None
        inputs, started = self.inputs(sizes, seed), time.monotonic()
        try:
            return Case(
                inputs, self.reference.run(self.model, inputs, self.rows, cpu_seconds=limit)
            )
        except RunError as error:
            return error
        finally:
            if (seconds := time.monotonic() - started) >= SLOW_SECONDS:
                self.log(f"Trying {self.space.describe(sizes)} took {seconds:.0f} s on the CPU")

    def _forget_largest(self) -> None:
        while self._kept_bytes > _KEPT_BYTES:
            sizes = {k: one.nbytes for k, one in self._results.items() if isinstance(one, Case)}
            largest = max(sizes, key=sizes.__getitem__)
            self._kept_bytes -= sizes[largest]
            del self._results[largest]
