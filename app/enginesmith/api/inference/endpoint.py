"""An engine that is ready, with its task and its replicas."""

import functools
import zlib
from collections.abc import Awaitable, Sequence
from dataclasses import replace

from enginesmith.answering.validation import Validator
from enginesmith.api.inference.replicas import Replicated
from enginesmith.api.inference.runner_client import RunnerClient, Terms
from enginesmith.api.inference.sequences import for_steps, holder_among, replica_hash
from enginesmith.core.targets import Backend
from enginesmith.core.tensors import Array
from enginesmith.ipc.runner_messages import Reply, Step
from enginesmith.tasks.serving import ServedModel, TaskServer, server_types

_SERVERS = server_types()


class Endpoint(Replicated[RunnerClient]):
    def __init__(self, model: ServedModel, backend: Backend | None) -> None:
        self.signature = signature = model.signature
        self.server = _SERVERS[signature.family](model)
        self.comparer = self.server.comparer
        self.validator = Validator(signature, backend)
        self.replicas = []

    @functools.cached_property
    def step_server(self) -> TaskServer:
        return TaskServer(replace(self.server.model, signature=for_steps(self.signature)))

    def run(self, inputs: Sequence[Array], terms: Terms) -> Awaitable[tuple[list[Array], Reply]]:
        """Runs on a replica. What has begun here ends here, even if another version takes over."""
        if terms.step:
            return self._run_step(inputs, terms, terms.step)
        if len(self.replicas) == 1:
            return self.replicas[0].run(inputs, terms)
        return self.take_turn().run(inputs, terms)

    async def _run_step(
        self, inputs: Sequence[Array], terms: Terms, step: Step
    ) -> tuple[list[Array], Reply]:
        """Runs a step on the replica that has its state, or that its sequence's name picks."""
        replicas = {replica.address: replica for replica in self.replicas}
        address = holder_among(replicas, step)
        address = address or sorted(replicas)[zlib.crc32(step.name) % len(replicas)]
        result = await replicas[address].run(inputs, terms)
        step.replica, step.has_run = replica_hash(address), True
        return result
