"""A build that is ready, and the choice among its replicas."""

import functools
import zlib
from collections.abc import Awaitable, Sequence

from enginesmith.api.inference.runner_client import RunnerClient, Terms
from enginesmith.api.inference.sequences import for_steps
from enginesmith.api.inference.validation import Validator
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import Array
from enginesmith.ipc.runner_messages import Reply


class Endpoint:
    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self.validator = Validator(signature)
        self.outputs = {spec.name: spec for spec in signature.outputs}
        self.replicas: list[RunnerClient] = []

    @property
    def is_open(self) -> bool:
        return self.least_busy().is_open

    @functools.cached_property
    def step_signature(self) -> Signature:
        return for_steps(self.signature)

    def require_room(self) -> None:
        self.least_busy().require_room()

    def run(self, inputs: Sequence[Array], terms: Terms) -> Awaitable[tuple[list[Array], Reply]]:
        """A request that has begun here ends here, even if another version has taken over."""
        if terms.step:  # Its state is in one replica.
            ordered = sorted(self.replicas, key=lambda replica: replica.address)
            return ordered[zlib.crc32(terms.step.sequence.encode()) % len(ordered)].run(
                inputs, terms
            )
        replica = self.least_busy()
        if len(self.replicas) > 1:  # Equals take turns, as other API processes choose too.
            self.replicas.remove(replica)
            self.replicas.append(replica)
        return replica.run(inputs, terms)

    def least_busy(self) -> RunnerClient:
        """By the requests of this process."""
        if len(self.replicas) == 1:
            return self.replicas[0]
        return min(self.replicas, key=lambda replica: (not replica.is_open, len(replica.pending)))
