"""Each model's latest slow and failed requests. API processes hand them to the supervisor."""

from collections import defaultdict, deque
from datetime import datetime
from operator import attrgetter

from msgspec import Struct

# For each model, of the slow and of the failed, so that neither crowds out the other.
MOST_KEPT = 50


class NotedRequest(Struct):
    """Describes a request, with nothing of its content."""

    time: datetime
    id: str
    model: str
    version: int
    # A path, or the name of a gRPC method.
    route: str
    status: int
    # None if it was answered.
    code: str | None
    key: str | None
    client: str | None
    ms: float
    stages: dict[str, float]
    trace_id: str | None


class RecentRequests:
    def __init__(self) -> None:
        # By model, and by whether they were answered.
        self._kept: dict[tuple[str, bool], deque[NotedRequest]] = defaultdict(
            lambda: deque(maxlen=MOST_KEPT)
        )

    def add(self, request: NotedRequest) -> None:
        self._kept[request.model, request.code is None].append(request)

    def of(self, model: str) -> list[NotedRequest]:
        """Lists a model's requests, newest first."""
        kept = [*self._kept.get((model, True), ()), *self._kept.get((model, False), ())]
        return sorted(kept, key=attrgetter("time"), reverse=True)

    def forget(self, model: str) -> None:
        for is_answered in (True, False):
            self._kept.pop((model, is_answered), None)

    def take(self) -> list[NotedRequest]:
        taken = [request for requests in self._kept.values() for request in requests]
        self._kept.clear()
        return taken
