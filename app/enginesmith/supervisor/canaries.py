"""Tells when a canary fails clearly more often than the live version, from this host's counts."""

import math
import time
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass

from enginesmith.core.trials import Trial
from enginesmith.ipc.routes import ModelRoutes
from enginesmith.ipc.usage import ANSWERED, Role, Usage

FEWEST_FAILURES = 5
# The counts are looked at several times a second, so the usual 5% would end every canary.
_CHANCE = 1e-5
# A canary that has done well for hours would otherwise take as long to be found out.
_RECENT_SECONDS = 60.0
# What stands for the live version's record when a canary takes every request.
_ASSUMED_ANSWERS = 20

# Requests, by ANSWERED or an error's code.
Outcomes = Counter[str]


@dataclass(frozen=True)
class _Reading:
    time: float
    canary: Outcomes
    control: Outcomes


class CanaryWatch:
    def __init__(self) -> None:
        self._watches: dict[tuple[str, Trial], _Watch] = {}

    def failing(
        self, models: Mapping[str, ModelRoutes], usage: Mapping[str, Mapping[int, Usage]]
    ) -> dict[str, str]:
        """Gives the reason why each failing canary must end, by model."""
        earlier, self._watches, reasons = self._watches, {}, {}
        for name, routes in models.items():
            if routes.canary:
                key, counts = (name, routes.canary), usage.get(name, {})
                watch = self._watches[key] = earlier.get(key) or _Watch(routes, counts)
                if reason := watch.judge(counts):
                    reasons[name] = reason
        return reasons


class _Watch:
    def __init__(self, routes: ModelRoutes, usage: Mapping[int, Usage]) -> None:
        self._first = _read(usage)
        self._recent = deque([self._first])
        self._record: Outcomes | None = None
        if routes.canary and routes.canary.share == 1:
            live = usage.get(routes.live_version or 0) or Usage()
            self._record = Counter({code: tally.count for code, tally in live.failures.items()})
            self._record[ANSWERED] = max(sum(live.latency.counts), _ASSUMED_ANSWERS)

    def judge(self, usage: Mapping[int, Usage]) -> str | None:
        self._recent.append(now := _read(usage))
        while self._recent[0].time < now.time - _RECENT_SECONDS:
            self._recent.popleft()
        for start in (self._first, self._recent[0]):
            control = self._record or now.control - start.control
            if reason := verdict(now.canary - start.canary, control):
                return reason
        return None


def verdict(canary: Outcomes, control: Outcomes) -> str | None:
    """Refusals count too: chance splits the requests, so a client's mistakes fall on both."""
    asked, others = canary.total(), control.total()
    failed, others_failed = asked - canary[ANSWERED], others - control[ANSWERED]
    if failed < FEWEST_FAILURES or failed * others <= 2 * others_failed * asked:
        return None
    if _chance(failed, asked, others_failed, others) > _CHANCE:
        return None
    code = max(canary.keys() - {ANSWERED}, key=canary.__getitem__)
    return (
        f"It failed {failed} of {asked} requests, most often with {code}, where the live version "
        f"failed {others_failed} of {others}."
    )


def _chance(failed: int, asked: int, others_failed: int, others: int) -> float:
    """Gives the chance that so many failures fall on the canary by luck (Fisher's exact test)."""
    failures, chance = failed + others_failed, 0.0
    for count in range(failed, min(asked, failures) + 1):
        ways = _log_choose(asked, count) + _log_choose(others, failures - count)
        chance += (term := math.exp(ways - _log_choose(asked + others, failures)))
        if term <= chance * 1e-6:
            break
    return chance


def _log_choose(total: int, chosen: int) -> float:
    return math.lgamma(total + 1) - math.lgamma(chosen + 1) - math.lgamma(total - chosen + 1)


def _read(usage: Mapping[int, Usage]) -> _Reading:
    def outcomes(role: Role) -> Outcomes:
        tallies = (one.in_all_trials().get(role) for one in usage.values())
        counts = sum((Counter(tally.outcomes) for tally in tallies if tally), Counter[str]())
        # A canary that begins takes over sequences under way, whose state it never had.
        del counts["sequence_lost"]
        return counts

    return _Reading(time.monotonic(), outcomes("canary"), outcomes("control"))
