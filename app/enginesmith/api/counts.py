"""What an API process has counted since the supervisor last collected its counts."""

from collections import Counter, defaultdict

from enginesmith.core.traffic import MAX_SHAPES, Seen, Shapes
from enginesmith.ipc.control_messages import Ping, Pong
from enginesmith.ipc.recent_requests import RecentRequests
from enginesmith.ipc.usage import Answered, Usage

# To add up this many takes about as long as one request does.
_ANSWERS_AT_ONCE = 128


class Counts:
    def __init__(self) -> None:
        # By model and version.
        self.usage: dict[str, dict[int, Usage]] = defaultdict(lambda: defaultdict(Usage))
        # By HTTP status.
        self.replies: Counter[int] = Counter()
        self.recent = RecentRequests()
        self._traffic: dict[str, dict[Shapes, Seen]] = defaultdict(dict)
        # Those that are not in `usage` yet, by model, version and build.
        self._answers: dict[tuple[str, int, str], list[Answered]] = defaultdict(list)

    def note_answer(self, model: str, version: int, build: str, answered: Answered) -> None:
        """Keeps a request to be counted with others, which costs far less than to count it now."""
        waiting = self._answers[model, version, build]
        waiting.append(answered)
        if len(waiting) == _ANSWERS_AT_ONCE:
            self._add_up(model, version, build)

    def seen(self, model: str, shapes: Shapes) -> Seen:
        """Gives the counts of the requests with these shapes, to add to."""
        histogram = self._traffic[model]
        if (seen := histogram.get(shapes)) is None:
            seen = Seen(shapes)
            if len(histogram) < MAX_SHAPES:
                histogram[shapes] = seen
        return seen

    def take(self, ping: Ping) -> Pong:
        """Gives the counts as the answer to `ping`, and starts again from zero."""
        for served in list(self._answers):
            self._add_up(*served)
        traffic = {model: list(seen.values()) for model, seen in self._traffic.items()}
        pong = Pong(ping.id, dict(self.usage), traffic, dict(self.replies), self.recent.take())
        for counts in (self.usage, self._traffic, self.replies):
            counts.clear()
        return pong

    def _add_up(self, model: str, version: int, build: str) -> None:
        answers, usage = self._answers.pop((model, version, build)), self.usage[model][version]
        usage.record_answers(answers)
        usage.record_use(build, answers[-1][-1])
