"""The memory that one API process spends on requests, and on replies."""

from enginesmith.core.errors import Overloaded


class MemoryBudget:
    def __init__(self, limit: int, subject: str) -> None:
        self.limit = limit
        self.subject = subject
        self.used = 0
        # Set by a refusal. Stalled readers are then dropped early.
        self.is_contended = False


class Holding:
    """One request's part of a budget. A request that is alone may pass the limit."""

    __slots__ = ("_budget", "_size")

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget = budget
        self._size = 0

    def __enter__(self) -> "Holding":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def require_room(self, size: int) -> None:
        budget = self._budget
        if budget.used > self._size and budget.used + size > budget.limit:
            budget.is_contended = True
            raise Overloaded(
                f"The service holds all the {budget.subject} that it may. Try again shortly."
            )

    def add(self, size: int) -> None:
        budget = self._budget
        if budget.used + size > budget.limit:
            self.require_room(size)
        self._size += size
        budget.used += size

    def count(self, size: int) -> None:
        """Counts memory that is spent already, whatever the budget allows."""
        self._size += size
        self._budget.used += size

    def release(self) -> None:
        self._budget.used -= self._size
        self._size = 0
