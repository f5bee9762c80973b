"""Queues by shape, and the batches formed from them. The scheduler says when one is taken."""

import bisect
from collections import deque
from collections.abc import Callable, Container
from itertools import accumulate

from msgspec import Struct

from enginesmith.backends.interface import RunShape
from enginesmith.backends.shape_selection import Choice, Key, Readiness, ShapeSelector
from enginesmith.core.tensors import Arrays
from enginesmith.ipc.runner_messages import Failure, Reply, Request


class Job(Struct, eq=False):
    request: Request
    inputs: Arrays
    key: Key
    rows: int
    answer: Callable[[Reply | Failure], None]
    # The inputs that hold for a whole run, which the others of its batch must have too.
    shared: tuple[bytes, ...] = ()

    def urgency(self) -> tuple[int, float]:
        return self.request.priority, self.request.sent

    def drop(self) -> None:
        self.answer(Failure(self.request.id, "deadline"))


class Batch(Struct, eq=False):
    jobs: list[Job]
    choice: Choice
    rows: int
    started: float
    # The rows that it would have had, if a larger shape were ready.
    waiting_rows: int

    def abandoned(self, now: float) -> list[bool]:
        return [job.request.deadline <= now for job in self.jobs]


class Batcher:
    def __init__(self, selector: ShapeSelector, batchable: bool) -> None:
        self._selector = selector
        self._batchable = batchable
        self._queues: dict[tuple[Key, tuple[bytes, ...]], deque[Job]] = {}

    def __bool__(self) -> bool:
        return bool(self._queues)

    def add(self, job: Job) -> None:
        queue = self._queues.get((job.key, job.shared))
        if queue is None:
            self._queues[job.key, job.shared] = deque([job])
        elif job.request.alone or job.request.priority < queue[-1].request.priority:
            bisect.insort(queue, job, key=Job.urgency)
        else:
            queue.append(job)

    def rows_behind(self, batch: Batch) -> int:
        """Counts the rows that wait, up to the batch's own number.

        Returns 0 unless they all may share a run, and are of its kind and no more urgent.
        """
        first, rows = batch.jobs[0], 0
        queue = self._queues.get((first.key, first.shared))
        if queue is None or len(self._queues) > 1 or not self._batchable:
            return 0
        for job in queue:
            if job.request.alone or job.request.priority < first.request.priority:
                return 0
            if (rows := rows + job.rows) >= batch.rows:
                return batch.rows
        return rows

    def take(
        self, now: float, readiness: Readiness, among: Container[RunShape] | None = None
    ) -> Batch | None:
        """Returns the most urgent batch whose first job has a shape of that readiness.

        With `among`, the batch runs at one of those shapes.
        """
        while True:
            head = None
            for (key, _), queue in self._queues.items():
                choice = self._selector.choose(key, (first := queue[0]).rows)
                if (
                    choice
                    and choice.readiness == readiness
                    and (among is None or choice.run_shape in among)
                    and (head is None or first.urgency() < head.urgency())
                ):
                    head = first
            if head is None:
                return None
            queue = self._queues[head.key, head.shared]
            batch = self._form(head.key, queue, now, readiness, among)
            if not queue:
                del self._queues[head.key, head.shared]
            if batch:
                return batch

    def _form(
        self,
        key: Key,
        queue: deque[Job],
        now: float,
        readiness: Readiness,
        among: Container[RunShape] | None,
    ) -> Batch | None:
        if queue[0].request.deadline <= now:
            queue.popleft().drop()
            return None
        jobs = [queue.popleft()]
        rows = jobs[0].rows
        may_grow = queue and self._batchable and not jobs[0].request.alone
        limit = self._selector.row_limit(key) if may_grow else 0
        while queue and rows + queue[0].rows <= limit and not queue[0].request.alone:
            job = queue.popleft()
            if job.request.deadline <= now:
                job.drop()
            else:
                jobs.append(job)
                rows += job.rows
        waiting_rows = rows
        if rows > jobs[0].rows > 0 and readiness == Readiness.WARM:
            # Only if whole requests make up that size.
            fewer = self._selector.efficient_rows(key, rows)
            if fewer < rows and fewer in accumulate(job.rows for job in jobs):
                while rows > fewer:
                    queue.appendleft(jobs.pop())
                    rows -= queue[0].rows
        # Profiles may leave gaps, and the ladder may end early. The first job always fits.
        while (
            (choice := self._selector.choose(key, rows)) is None
            or choice.readiness < readiness
            or (among is not None and choice.run_shape not in among)
        ):
            queue.appendleft(jobs.pop())
            rows -= queue[0].rows
        return Batch(jobs, choice, rows, now, waiting_rows)
