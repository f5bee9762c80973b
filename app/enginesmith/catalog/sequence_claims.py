"""Which host holds each sequence's state, where several hosts share the database.

A claim is "open" while its host may run the sequence's steps. Another host that gets a request of
that sequence makes it "lost", and "settled" once the holder can no longer be unaware of that.
"""

from collections.abc import Collection

from sqlalchemy import ARRAY, BigInteger, any_, delete, func, insert, literal, select, update

from enginesmith.catalog.database import Database
from enginesmith.catalog.tables import sequence_claims as claims


class SequenceClaims:
    """The claims of one host, each known by its sequence's ticket. It needs Postgres."""

    def __init__(self, database: Database, host: str) -> None:
        self._database = database
        self._host = host

    def take(self, name: bytes, ticket: int | None) -> list[int]:
        """Takes the sequence from other hosts, and claims it if there is a ticket.

        Returns their claims that are not yet settled.
        """
        theirs = (claims.c.name == name, claims.c.host != self._host, claims.c.state != "settled")
        losing = update(claims).where(*theirs).values(state="lost").returning(claims.c.ticket)
        with self._database.write() as connection:
            # Or two hosts that start it at once would each miss the other's row.
            lock = func.pg_advisory_xact_lock(int.from_bytes(name[:8], signed=True))
            connection.execute(select(lock))
            if ticket is not None:
                ours = {"host": self._host, "state": "open", "renewed_at": self._database.now()}
                connection.execute(insert(claims).values(ticket=ticket, name=name, **ours))
            return list(connection.scalars(losing))

    def settle(self, tickets: Collection[int]) -> None:
        with self._database.write() as connection:
            settling = update(claims).where(claims.c.ticket.in_(tickets))
            connection.execute(settling.values(state="settled"))

    def lost(self) -> dict[int, bytes]:
        """Lists the sequences that other hosts have taken from this one, by ticket."""
        ours = select(claims.c.ticket, claims.c.name).filter_by(host=self._host)
        with self._database.read() as connection:
            rows = connection.execute(ours.where(claims.c.state.in_(("lost", "settled"))))
            return {row.ticket: row.name for row in rows}

    def release(self, tickets: Collection[int]) -> None:
        """Deletes the claims of tickets that this host has revoked."""
        with self._database.write() as connection:
            # As one array, since Postgres limits the number of parameters.
            listed = any_(literal(list(tickets), ARRAY(BigInteger)))
            connection.execute(delete(claims).where(claims.c.ticket == listed))

    def renew(self, forgotten_after: float) -> dict[int, bytes]:
        """Renews and lists this host's claims. Deletes those that no host renewed for so long."""
        now = self._database.now()
        renewing = update(claims).filter_by(host=self._host).values(renewed_at=now)
        with self._database.write() as connection:
            rows = connection.execute(renewing.returning(claims.c.ticket, claims.c.name)).all()
            connection.execute(delete(claims).where(claims.c.renewed_at < now - forgotten_after))
            return {row.ticket: row.name for row in rows}
