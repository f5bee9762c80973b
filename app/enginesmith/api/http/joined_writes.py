"""Uvicorn writes a reply's head and body apart, which takes two packets and two wake-ups."""

import asyncio
from typing import Any

# In the `state` of every request's scope.
JOINER = "enginesmith.joiner"


class Joiner:
    """A transport that, once told to, keeps its next write back for the one that follows."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._head = b""
        self.keeps_next = False
        self.is_closing = transport.is_closing

    def write(self, data: bytes) -> None:
        if self.keeps_next:
            self._head, self.keeps_next = data, False
        elif self._head:
            head, self._head = self._head, b""
            self._transport.writelines((head, data))
        else:
            self._transport.write(data)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)
