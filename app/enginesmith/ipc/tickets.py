"""The tickets of a host's open sequences, in a file that its processes share.

Each start of a sequence draws a new ticket. A runner keeps it with the state, and runs a step only
if the step brings the same one. So to replace or revoke a ticket here makes every older state
unreachable at once, in whichever engine or replica it lies.

The file is a hash table of fixed size. A full bucket forgets its longest idle sequence, so nothing
needs to be swept, and the worst that can happen to a sequence is that it is lost.
"""

import fcntl
import os
import secrets
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

NAME_BYTES = 16
NO_TICKET = 0

_ENTRY = struct.Struct(f"{NAME_BYTES}sQII")
_BUCKETS = 2**14
_BUCKET_BYTES = 32 * _ENTRY.size


class Entry(NamedTuple):
    name: bytes
    ticket: int
    # A hash of the address of the replica that has the state. 0 until the start has run.
    replica: int
    # In seconds since the epoch.
    last_used: int


class Tickets:
    """Keeps each sequence's ticket in a shared file.

    A sequence's name is a hash of NAME_BYTES. Writers lock its bucket, and readers need not.
    """

    def __init__(self, descriptor: int) -> None:
        self._file = descriptor

    def find(self, name: bytes) -> Entry | None:
        bucket = self._read(name)
        place = bucket.find(name)
        return None if place < 0 else Entry(*_ENTRY.unpack_from(bucket, place))

    def draw(self, name: bytes) -> int:
        """Gives the sequence a new ticket, in place of any that it has."""
        ticket = 1 + secrets.randbits(62)
        with self._locked(name) as bucket:
            place = bucket.find(name)
            if place < 0:
                times = [last_used for *_, last_used in _ENTRY.iter_unpack(bucket)]
                place = times.index(min(times)) * _ENTRY.size
            self._write(name, place, _ENTRY.pack(name, ticket, 0, int(time.time())))
        return ticket

    def note_use(self, name: bytes, ticket: int, replica: int) -> None:
        """Records where and when a step ran, unless its ticket is no longer in force."""
        entry = Entry(name, ticket, replica, int(time.time()))
        if self.find(name) != entry:
            self._replace(name, ticket, _ENTRY.pack(*entry))

    def revoke(self, name: bytes, ticket: int) -> None:
        """Revokes that ticket, and leaves a later one of the same sequence in force."""
        self._replace(name, ticket, bytes(_ENTRY.size))

    def _replace(self, name: bytes, ticket: int, entry: bytes) -> None:
        with self._locked(name) as bucket:
            place = bucket.find(name)
            if place >= 0 and Entry(*_ENTRY.unpack_from(bucket, place)).ticket == ticket:
                self._write(name, place, entry)

    @contextmanager
    def _locked(self, name: bytes) -> Iterator[bytes]:
        """Yields the name's bucket. The kernel frees the lock of a process that dies."""
        fcntl.lockf(self._file, fcntl.LOCK_EX, _BUCKET_BYTES, _bucket_start(name))
        try:
            yield self._read(name)
        finally:
            fcntl.lockf(self._file, fcntl.LOCK_UN, _BUCKET_BYTES, _bucket_start(name))

    def _read(self, name: bytes) -> bytes:
        """Reads the name's bucket. What lies past the end of the file is empty."""
        return os.pread(self._file, _BUCKET_BYTES, _bucket_start(name)).ljust(_BUCKET_BYTES, b"\0")

    def _write(self, name: bytes, place: int, entry: bytes) -> None:
        os.pwrite(self._file, entry, _bucket_start(name) + place)


def _bucket_start(name: bytes) -> int:
    return int.from_bytes(name[:4]) % _BUCKETS * _BUCKET_BYTES
