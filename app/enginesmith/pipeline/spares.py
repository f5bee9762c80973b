"""Blocks of shared memory that are borrowed ahead of need, so that a call does not wait for one."""

import asyncio
from collections.abc import Callable

from enginesmith.core.tensors import Array

_MOST_SPARES = 8
# A spare serves a need of at least this share of its size.
_LEAST_SHARE = 0.25
# So an idle pipeline holds none.
_KEPT_SECONDS = 1.0


class Spares:
    def __init__(self, borrow: Callable[[int], "asyncio.Future[Array | None]"]) -> None:
        self._borrow = borrow
        # By id, the oldest first.
        self._blocks: dict[int, Array] = {}
        self._ordered = 0
        self._expiry: asyncio.TimerHandle | None = None

    def take(self, size: int) -> Array | None:
        """Takes a block for that many bytes, if there is one. Any thread may call this."""
        for key, block in list(self._blocks.items()):
            if _LEAST_SHARE * block.size <= size <= block.size and (
                self._blocks.pop(key, None) is not None
            ):
                return block
        return None

    def order(self, size: int) -> None:
        if self._ordered < _MOST_SPARES:
            self._ordered += 1
            self._borrow(size).add_done_callback(self._keep)

    def _keep(self, lent: "asyncio.Future[Array | None]") -> None:
        self._ordered -= 1
        if (block := lent.result()) is None:
            return
        self._blocks[id(block)] = block
        for key in list(self._blocks)[:-_MOST_SPARES]:
            self._blocks.pop(key, None)
        self._expiry = self._expiry or lent.get_loop().call_later(_KEPT_SECONDS, self._expire)

    def _expire(self) -> None:
        self._blocks.clear()
        self._expiry = None
