"""Runs a request on a pipeline. Its calls come back here, and take the path of any request."""

import functools
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from enginesmith.answering.body import InferBody
from enginesmith.answering.pieces import reply_too_large
from enginesmith.answering.pipeline_inputs import PassedInput, read_pipeline_inputs
from enginesmith.api.inference.call import Answer, Call, Infer
from enginesmith.api.inference.pipeline_client import PipelineClient
from enginesmith.api.inference.replicas import Replicated
from enginesmith.api.inference.running import Result
from enginesmith.api.stages import QUEUE
from enginesmith.core.errors import InvalidInput
from enginesmith.core.keys import CALLER, NO_KEY
from enginesmith.core.names import quoted
from enginesmith.core.profiles import DEFAULT_PROFILE
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import Arrays
from enginesmith.ipc.runner_messages import Reply
from enginesmith.system.settings import Settings
from enginesmith.system.threads import off_loop_if
from enginesmith.tasks.comparing import TaskComparer
from enginesmith.tasks.serving import stated_parameters

_KEPT_OPTIONS = 256


class PipelineEndpoint(Replicated[PipelineClient]):
    comparer = TaskComparer()

    def __init__(self, signature: Signature, settings: Settings) -> None:
        assert signature.pipeline is not None
        self.signature, self.pipeline, self._settings = signature, signature.pipeline, settings
        self.replicas = []

    async def run(
        self,
        call: Call,
        infer: Infer,
        send: Callable[[Result], Awaitable[None]] | None = None,
        may_write: bool = False,
    ) -> Result:
        """Runs a request. `infer` answers the pipeline's calls, and `send` takes a stream.

        Unless the pipeline `may_write` to the request's arrays, it gets copies.
        """
        self.least_busy().require_room()
        self._check(call)
        inputs = await off_loop_if(call.is_large, read_pipeline_inputs, call.inputs, self.signature)
        # A calling pipeline may go on using the arrays that it has passed.
        if not may_write or PassedInput in map(type, call.inputs.values()):
            inputs = {k: v.copy() if isinstance(v, np.ndarray) else v for k, v in inputs.items()}
        call.stages.enter(QUEUE)
        started = time.monotonic()
        given: set[str] = set()

        async def send_result(outputs: Arrays) -> None:
            assert send is not None
            given.update(outputs)
            await send(self._result(outputs, call.outputs, started))

        make_call = functools.partial(self._call_model, call, infer)
        sender = send_result if send and self.pipeline.streams else None
        outputs = await self.take_turn().run(inputs, call.deadline, make_call, sender)
        if call.outputs:
            _require_outputs(call.outputs, sorted(given) if outputs is None else outputs)
        result = self._result(outputs or {}, call.outputs, started)
        result.ends_stream = outputs is None
        return result

    def _check(self, call: Call) -> None:
        if call.require:
            call.require(self.signature)
        if call.parameters:
            name = next(iter(call.parameters))
            message = f"A pipeline takes no {name} beside its inputs. Send it as one of them."
            raise InvalidInput(message, "invalid_request")
        if call.step or call.profile:
            message = "A pipeline has no sequences and no profiles. Drop those fields."
            raise InvalidInput(message, "invalid_request")

    def _result(self, outputs: Arrays, asked: Sequence[str] | None, started: float) -> Result:
        if asked:
            outputs = {name: outputs[name] for name in asked if name in outputs}
        most = self._settings.max_reply_bytes
        if sum([array.nbytes for array in outputs.values()]) > most:
            raise reply_too_large(most)
        run = Reply(0, [], [], DEFAULT_PROFILE, 1, 0.0, time.monotonic() - started, leads=True)
        return Result(outputs, [run], rows=1)

    async def _call_model(
        self,
        request: Call,
        infer: Infer,
        model: str,
        inputs: dict[str, Any],
        options: bytes,
    ) -> Answer:
        """Makes one of the pipeline's calls, with the deadline and the priority of its request."""
        if (version := self.pipeline.uses.get(model)) is None:
            raise InvalidInput(f"'{model[:80]}' is not in the pipeline's uses.")
        # The admin who uploaded the pipeline has chosen its models, whatever this key may see.
        CALLER.set(NO_KEY)
        body = _read_options(options)
        call = replace(
            request,
            model=model,
            version=version,
            build=None,
            inputs={name: PassedInput(value) for name, value in inputs.items()},
            parameters=stated_parameters(body),
            outputs=body.outputs,
            profile=body.profile,
            top_k=body.top_k,
            stages=request.stages.of_call(),
            is_large=False,
            is_for_tensors=False,
            require=None,
            send_result=None,
        )
        answer = await infer(call)
        if body.top_k and not answer.is_interpreted:
            message = "In a call, top_k only limits detections. Rank scores with np.argsort."
            raise InvalidInput(message, "invalid_request")
        return answer


def _require_outputs(asked: Sequence[str], given: Collection[str]) -> None:
    if unknown := [name for name in asked if name not in given]:
        message = f"There is no output '{unknown[0][:80]}'. Use {quoted(given)}."
        raise InvalidInput(message, "unknown_output")


@functools.lru_cache(_KEPT_OPTIONS)
def _read_options(options: bytes) -> InferBody:
    try:
        body = msgspec.convert(msgspec.json.decode(options) | {"inputs": {}}, InferBody)
    except msgspec.ValidationError as error:
        raise InvalidInput(f"Its options are wrong: {error}.", "invalid_request") from None
    if body.timeout_ms or body.priority or body.score:
        message = "Its options cannot hold timeout_ms, priority or score."
        raise InvalidInput(message, "invalid_request")
    return body
