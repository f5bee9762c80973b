"""Answers bodies of /infer with an engine in this process, where the API would use a runner."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from enginesmith.answering.body import (
    InferBody,
    parsed_reply,
    task_request,
)
from enginesmith.answering.pieces import run_parts
from enginesmith.answering.validation import Validator
from enginesmith.backends import ladder
from enginesmith.backends.interface import Engine
from enginesmith.backends.shape_selection import ShapeSelector
from enginesmith.backends.stacking import stack, unpadded
from enginesmith.core.signature import Signature
from enginesmith.core.targets import Device
from enginesmith.core.tensors import Array, Arrays
from enginesmith.system.settings import Settings
from enginesmith.tasks.serving import Prepared, ServedModel, TaskAnswer, server_types
from enginesmith.verification.cases import taken_rows

# Processes that hold engines are not told the service's settings, so the default limits hold.
_SETTINGS = Settings()


class LocalModel:
    def __init__(
        self, signature: Signature, fetch: Callable[[str, int], Path], device: Device = "cpu"
    ) -> None:
        self.signature = signature
        model = ServedModel(signature, device, _SETTINGS, fetch)
        self.server = server_types()[signature.family](model)
        self._validator = Validator(signature)

    async def prepare(self, body: InferBody) -> Prepared:
        """Makes the engine's inputs, or raises the ServiceError that a client would get."""
        request = task_request(body, time.monotonic() + _SETTINGS.load_timeout_seconds)
        self.server.check_parameters(request)
        return await self.server.prepare(request, None)

    async def reply(self, engine: Engine, body: InferBody) -> dict[str, Any]:
        """Returns the reply as a client would parse it, without the fields about the run."""
        signature, prepared = self.signature, await self.prepare(body)
        names, profile = self._validator.outputs(prepared.outputs), (body.profile or "").strip()
        parts = [self._validator.part(one, profile or None) for one in batches_of(prepared)]

        async def run(arrays: Sequence[Array]) -> tuple[list[Array], None]:
            inputs = {spec.name: one for spec, one in zip(signature.inputs, arrays, strict=True)}
            outputs = run_as_served(engine, signature, inputs, profile or None)
            return [outputs[name].copy() for name in names], None

        outputs, _ = await run_parts(run, signature, parts, names, _SETTINGS.max_reply_bytes)
        answer = TaskAnswer(outputs=dict(zip(names, outputs, strict=True)))
        if prepared.finish:
            await prepared.finish(answer)
        return parsed_reply(body, signature, answer)


def run_as_served(
    engine: Engine, signature: Signature, inputs: Arrays, profile: str | None
) -> Arrays:
    """Runs one request on the profile, and at the shapes, that a runner would choose.

    A GPU has other kernels for other shapes, so a run at the request's own would check an answer
    that no client gets.
    """
    selector = ShapeSelector(signature, rounds=engine.is_on_gpu)
    shapes = tuple(inputs[spec.name].shape for spec in signature.inputs)
    rows, length = ladder.rows_of(signature, shapes), ladder.length_of(signature, shapes)
    chosen = selector.best_fit(selector.key(profile, shapes, selector.values(inputs)), rows)
    assert chosen is not None  # Validation has found a profile.
    if not (engine.is_on_gpu and signature.batchable):
        return engine.run(inputs, chosen.profile)
    outputs = engine.run(stack(signature, [inputs], chosen.shapes), chosen.profile)
    padded = signature.padding.output_axes if signature.padding else {}
    return {
        name: unpadded(output, padded.get(name, ()), length)
        for name, output in taken_rows(signature.outputs, outputs, rows).items()
    }


def batches_of(prepared: Prepared) -> list[Arrays]:
    return [prepared.inputs] if isinstance(prepared.inputs, dict) else prepared.inputs
