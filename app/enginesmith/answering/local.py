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
from enginesmith.answering.warm import run_padded
from enginesmith.backends.interface import Engine
from enginesmith.core.signature import Signature
from enginesmith.core.targets import Device
from enginesmith.core.tensors import Array, Arrays
from enginesmith.system.settings import Settings
from enginesmith.tasks.serving import Prepared, ServedModel, TaskAnswer, server_types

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
            outputs = run_padded(engine, signature, inputs, self._profile_for(inputs, profile))
            return [outputs[name].copy() for name in names], None

        outputs, _ = await run_parts(run, signature, parts, names, _SETTINGS.max_reply_bytes)
        answer = TaskAnswer(outputs=dict(zip(names, outputs, strict=True)))
        if prepared.finish:
            await prepared.finish(answer)
        return parsed_reply(body, signature, answer)

    def _profile_for(self, inputs: Arrays, name: str) -> int:
        profiles = self.signature.profiles
        extents = {
            key: tuple(array.ravel().tolist()) if profiles[0].inputs[key].values else array.shape
            for key, array in inputs.items()
        }
        return next(
            number
            for number, profile in enumerate(profiles)
            if name in ("", profile.name) and profile.holds(extents)
        )


def batches_of(prepared: Prepared) -> list[Arrays]:
    return [prepared.inputs] if isinstance(prepared.inputs, dict) else prepared.inputs
