"""Queues by shape, and the batches formed from them. Nothing here waits for more to come."""

import bisect
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from enginesmith.serving.planner import Choice, Key, Planner
from enginesmith.serving.runner_messages import Request
from enginesmith.tensors import Arrays


@dataclass(slots=True, eq=False)
class Job:
    request: Request
    inputs: Arrays
    key: Key
    rows: int
    # Where the answer goes.
    client: Any
    # It was in a batch that failed, and must now show whether it was at fault.
    alone: bool = False

    def urgency(self) -> tuple[int, float]:
        return self.request.priority, self.request.sent


@dataclass(slots=True)
class Batch:
    jobs: list[Job]
    choice: Choice
    rows: int
    started: float


class Batcher:
    def __init__(self, planner: Planner, batchable: bool, drop: Callable[[Job], None]) -> None:
        """`drop` receives the jobs whose deadlines pass in the queue."""
        self._planner = planner
        self._batchable = batchable
        self._drop = drop
        self._queues: dict[Key, deque[Job]] = {}

    def __bool__(self) -> bool:
        return bool(self._queues)

    def add(self, job: Job) -> None:
        queue = self._queues.get(job.key)
        if queue is None:
            self._queues[job.key] = deque([job])
        elif job.alone or job.request.priority < queue[-1].request.priority:
            bisect.insort(queue, job, key=Job.urgency)
        else:
            queue.append(job)

    def take(self, now: float, warm: bool, busy: bool = False) -> Batch | None:
        """The most urgent batch among those that are, or are not, on the warm ladder.

        `busy` says that another batch is running, so that no exclusive one may start.
        """
        while head := self._next_head(warm, busy):
            queue = self._queues[head.key]
            batch = self._form(head.key, queue, now, warm, busy)
            if not queue:
                del self._queues[head.key]
            if batch:
                return batch
        return None

    def _next_head(self, warm: bool, busy: bool) -> Job | None:
        heads = sorted((queue[0] for queue in self._queues.values()), key=Job.urgency)
        for head in heads:
            choice = self._planner.choose(head.key, head.rows, busy)
            if choice and self._planner.is_exclusive(choice.rung):
                # In its turn it holds back all others, or a busy GPU would never fall idle.
                if head is heads[0]:
                    return head if choice.warm == warm and not busy else None
            elif choice and choice.warm == warm:
                return head
        return None

    def _form(
        self, key: Key, queue: deque[Job], now: float, warm: bool, busy: bool
    ) -> Batch | None:
        if queue[0].request.deadline <= now:
            self._drop(queue.popleft())
            return None
        jobs = [queue.popleft()]
        rows = jobs[0].rows
        limit = self._planner.row_limit(key) if self._batchable and not jobs[0].alone else 0
        while queue and rows + queue[0].rows <= limit and not queue[0].alone:
            job = queue.popleft()
            if job.request.deadline <= now:
                self._drop(job)
            else:
                jobs.append(job)
                rows += job.rows
        # Profiles may leave gaps, and the ladder may end early. The first job always fits.
        while (
            (choice := self._planner.choose(key, rows, busy)) is None
            or (warm and not choice.warm)
            or (busy and self._planner.is_exclusive(choice.rung))
        ):
            queue.appendleft(jobs.pop())
            rows -= queue[0].rows
        return Batch(jobs, choice, rows, now)
