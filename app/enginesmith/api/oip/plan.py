"""What follows from the header of a request, whether it came by HTTP or by gRPC.

Most clients send one header again and again, with new tensors. Its plan is then made only once.
"""

from collections.abc import Callable, Sequence

import numpy as np

from enginesmith.api.inference.call import Answer, Call
from enginesmith.api.inference.sequences import read_step
from enginesmith.api.oip.classification import classify
from enginesmith.api.oip.inputs import DeclaredInput, OipInput
from enginesmith.api.oip.request import OipRequest, RequestParameters, malformed
from enginesmith.api.oip.versions import parse_version
from enginesmith.api.stages import Stages
from enginesmith.core.errors import InvalidInput
from enginesmith.core.tensors import Array
from enginesmith.system.settings import Settings
from enginesmith.system.threads import off_loop
from enginesmith.tasks.serving import SentInput, stated_parameters

# Together, these bound the memory of the plans that are kept.
KEPT_PLANS = 256
KEPT_HEADER_BYTES = 2048


class Plan:
    """Requests share it, so nothing in it may change with one of them."""

    def __init__(self, model: str, version: str | None, request: OipRequest) -> None:
        self.model = model
        self.request = request
        self.given = request.parameters or RequestParameters()
        self._declared = [DeclaredInput(tensor) for tensor in request.inputs]
        if len({tensor.name for tensor in request.inputs}) != len(request.inputs):
            message = "An input is listed twice. Stack its rows in one."
            raise InvalidInput(message, "invalid_request")
        self._version = parse_version(model, version)
        self._parameters = stated_parameters(self.given)
        asked = {output.name: output.parameters for output in request.outputs or ()}
        self._outputs = tuple(asked)
        # By output: how many classes are to stand in place of its scores.
        self.classes = {
            name: wish.classification
            for name, wish in asked.items()
            if wish and wish.classification
        }

    def split_inputs(self, body: Array, offset: int) -> dict[str, SentInput]:
        """Gives each input its part of the binary data, which starts at `offset`."""
        inputs: dict[str, SentInput] = {}
        end = offset
        for declared in self._declared:
            own = None if declared.size is None else body[end : (end := end + declared.size)]
            inputs[declared.name] = OipInput(declared, own)
        if end != len(body):
            found, stated = len(body) - offset, end - offset
            raise malformed(f"it has {found} bytes of binary data, but its inputs declare {stated}")
        return inputs

    def pair_inputs(self, binary: Sequence[Array | None]) -> dict[str, SentInput]:
        """Gives each input its binary data, where that came apart from the others'."""
        pairs = zip(self._declared, binary, strict=True)
        return {declared.name: OipInput(declared, own) for declared, own in pairs}

    def call(
        self,
        inputs: dict[str, SentInput],
        settings: Settings,
        stages: Stages,
        hold: Callable[[int], None],
        is_large: bool,
    ) -> Call:
        given = self.given
        return Call(
            model=self.model,
            version=self._version,
            build=given.build,
            inputs=inputs,
            parameters=self._parameters,
            outputs=self._outputs,
            profile=given.profile,
            priority=given.priority,
            step=read_step(given.sequence_id, given.sequence_start, given.sequence_end),
            stages=stages,
            deadline=stages.started + (given.timeout / 1e6 or settings.request_timeout_ms / 1000),
            hold=hold,
            is_large=is_large,
        )

    async def classify(self, answer: Answer) -> None:
        """Puts classes in place of scores, where they were asked for."""
        for name, count in self.classes.items():
            scores = answer.outputs[name]
            shape, strings = await off_loop(classify, scores, name, answer.signature, count)
            answer.outputs[name] = np.array(strings, object).reshape(shape)
