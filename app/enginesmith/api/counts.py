"""What an API process has counted since the supervisor last collected its counts."""

from collections import Counter, defaultdict

from enginesmith.core.traffic import MAX_SHAPES, Seen, Shapes
from enginesmith.ipc.control_messages import Ping, Pong
from enginesmith.ipc.recent_requests import RecentRequests
from enginesmith.ipc.usage import Usage


class Counts:
    def __init__(self) -> None:
        # By model and version.
        self.usage: dict[str, dict[int, Usage]] = defaultdict(lambda: defaultdict(Usage))
        # By HTTP status.
        self.replies: Counter[int] = Counter()
        self.recent = RecentRequests()
        self._traffic: dict[str, dict[Shapes, Seen]] = defaultdict(dict)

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
        traffic = {model: list(seen.values()) for model, seen in self._traffic.items()}
        pong = Pong(ping.id, dict(self.usage), traffic, dict(self.replies), self.recent.take())
        for counts in (self.usage, self._traffic, self.replies):
            counts.clear()
        return pong
