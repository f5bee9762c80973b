"""Counts and timings of requests. API processes gather them, and the supervisor adds them up."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import datetime
from functools import partial
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Literal

from msgspec import Struct, field

from enginesmith.core.trials import Trial
from enginesmith.ipc.runner_messages import Reply

# Upper bounds, in seconds. A histogram has one more bucket, for all that is slower.
BUCKETS = tuple(base * 10.0**power for power in range(-4, 2) for base in (1, 2.5, 5))

# "control" is what the live version gets of the requests that a canary might have had.
Role = Literal["control", "canary", "shadow"]
ANSWERED, DROPPED = "answered", "dropped"
# A request's runs, its rows, the seconds that it took, and when it ended, since the epoch.
Answered = tuple[Sequence[Reply], int, float, float]


class Histogram(Struct):
    counts: list[int] = field(default_factory=lambda: [0] * (len(BUCKETS) + 1))
    seconds: float = 0.0

    def observe(self, times: Sequence[float]) -> None:
        for bucket, count in Counter(map(partial(bisect_left, BUCKETS), times)).items():
            self.counts[bucket] += count
        self.seconds += sum(times)

    def add(self, other: "Histogram") -> None:
        self.counts = [
            ours + theirs for ours, theirs in zip(self.counts, other.counts, strict=True)
        ]
        self.seconds += other.seconds


class Tally(Struct):
    count: int = 0
    seconds: float = 0.0


class TrialTally(Struct):
    """Counts one version's requests in one role of one trial."""

    # By ANSWERED, DROPPED or an error's code.
    outcomes: dict[str, int] = field(default_factory=dict)
    # Of a shadow's answers: those that were held against the live ones, and those that agreed.
    compared: int = 0
    agreed: int = 0

    def record(self, outcome: str, count: int = 1) -> None:
        self.outcomes[outcome] = self.outcomes.get(outcome, 0) + count

    def record_agreement(self, agrees: bool) -> None:
        self.compared += 1
        self.agreed += agrees

    def add(self, other: "TrialTally") -> None:
        self.compared += other.compared
        self.agreed += other.agreed
        for outcome, count in other.outcomes.items():
            self.record(outcome, count)


class Usage(Struct):
    """Counts one version's use since the service started.

    The histograms count answered requests.
    """

    latency: Histogram = field(default_factory=Histogram)
    queue: Histogram = field(default_factory=Histogram)
    compute: Histogram = field(default_factory=Histogram)
    rows: int = 0
    profiles: dict[str, int] = field(default_factory=dict)
    # Engine runs, by batch size.
    runs: dict[int, Tally] = field(default_factory=dict)
    # By error code.
    failures: dict[str, Tally] = field(default_factory=dict)
    # Seconds since the epoch.
    last_request: float = 0.0
    # The same, by build.
    last_used: dict[str, float] = field(default_factory=dict)
    # By role, and by the time at which the canary or the shadow started.
    trials: dict[tuple[Role, datetime], TrialTally] = field(default_factory=dict)

    def record_answers(self, answers: Sequence[Answered]) -> None:
        """Counts requests, oldest first. Of one that was split, the last run stands for all."""
        runs, rows, seconds, ends = zip(*answers, strict=True)
        last_runs = map(itemgetter(-1), runs)
        described = map(attrgetter("queue_seconds", "compute_seconds", "profile"), last_runs)
        queued, computed, profiles = zip(*described, strict=True)
        self.latency.observe(seconds)
        self.queue.observe(queued)
        self.compute.observe(computed)
        self.rows += sum(rows)
        for profile, count in Counter(profiles).items():
            self.profiles[profile] = self.profiles.get(profile, 0) + count
        self.record_runs(chain.from_iterable(runs), ends[-1])

    def record_runs(self, replies: Iterable[Reply], now: float) -> None:
        """Counts the runs that these replies lead, so that each is counted once."""
        self.last_request = max(self.last_request, now)
        for reply in filter(attrgetter("leads"), replies):
            if not (tally := self.runs.get(reply.batch_size)):
                tally = self.runs[reply.batch_size] = Tally()
            tally.count += 1
            tally.seconds += reply.compute_seconds

    def record_use(self, build: str, now: float) -> None:
        self.last_used[build] = max(self.last_used.get(build, 0.0), now)

    def record_failure(self, code: str, seconds: float) -> None:
        _count(self.failures.setdefault(code, Tally()), 1, seconds)

    def in_trial(self, role: Role, trial: Trial) -> TrialTally:
        """Gives the counts of one trial, to add to."""
        return self.trials.setdefault((role, trial.started_at), TrialTally())

    def in_all_trials(self) -> dict[Role, TrialTally]:
        totals: dict[Role, TrialTally] = {}
        for (role, _), tally in self.trials.items():
            totals.setdefault(role, TrialTally()).add(tally)
        return totals

    def add(self, other: "Usage") -> None:
        self.latency.add(other.latency)
        self.queue.add(other.queue)
        self.compute.add(other.compute)
        self.rows += other.rows
        self.last_request = max(self.last_request, other.last_request)
        self.last_used |= other.last_used
        for trial, counts in other.trials.items():
            self.trials.setdefault(trial, TrialTally()).add(counts)
        for profile, count in other.profiles.items():
            self.profiles[profile] = self.profiles.get(profile, 0) + count
        for size, tally in other.runs.items():
            _count(self.runs.setdefault(size, Tally()), tally.count, tally.seconds)
        for code, tally in other.failures.items():
            _count(self.failures.setdefault(code, Tally()), tally.count, tally.seconds)


def _count(tally: Tally, count: int, seconds: float) -> None:
    tally.count += count
    tally.seconds += seconds
