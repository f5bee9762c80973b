"""What an API process's connections to runners and to pipelines have in common."""

import socket
from collections.abc import Sized
from typing import Generic, TypeVar

from enginesmith.core.errors import Overloaded, Unavailable
from enginesmith.ipc.channel import Channel
from enginesmith.ipc.control_messages import RunnerEnded
from enginesmith.system.settings import Settings


class RunnerLost(Unavailable):
    """The runner ended before it answered.

    With `may_resend`, the request is not known to have harmed its runner.
    """

    default_code = "runner_lost"

    def __init__(self, may_resend: bool, alone: bool = False) -> None:
        super().__init__(
            "The model's runner ended during this request, and is being replaced. Try again."
        )
        self.may_resend, self.alone = may_resend, alone


class ReplicaClient:
    """A connection to one loaded copy of a build."""

    # The requests that it has yet to answer.
    pending: Sized

    def __init__(self, address: str, channel: Channel, settings: Settings) -> None:
        self.address, self._channel, self._settings = address, channel, settings
        self.ending: RunnerEnded | None = None
        self.is_open = False

    async def open(self) -> None:
        connection = socket.socket(socket.AF_UNIX)
        connection.setblocking(False)
        try:
            connection.connect(self.address)
        except OSError:  # It has ended already, and new routes will follow.
            connection.close()
            return
        await self._channel.open(connection)
        self.is_open = True

    def close_when_answered(self) -> None:
        """Parts from it once its requests are answered, as no route leads here any more."""
        raise NotImplementedError

    def require_room(self) -> None:
        if len(self.pending) >= (most := self._settings.max_queue):
            raise Overloaded(f"{most} requests already wait for this model. Try again shortly.")


Client = TypeVar("Client", bound=ReplicaClient)


class Replicated(Generic[Client]):
    """A build that is ready, and the choice among its replicas."""

    replicas: list[Client]

    @property
    def is_open(self) -> bool:
        return self.least_busy().is_open

    def least_busy(self) -> Client:
        """Finds the replica with the fewest requests of this process."""
        if len(self.replicas) == 1:
            return self.replicas[0]
        return min(self.replicas, key=lambda replica: (not replica.is_open, len(replica.pending)))

    def take_turn(self) -> Client:
        """Picks the least busy replica. Equals take turns, as other API processes choose too."""
        self.replicas.remove(replica := self.least_busy())
        self.replicas.append(replica)
        return replica
