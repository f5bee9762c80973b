"""An inference and its answer, in the form that every protocol translates to and from."""

from collections.abc import Awaitable, Callable
from typing import Annotated, TypedDict

from msgspec import Meta

from enginesmith.api.inference.endpoint import Endpoint
from enginesmith.api.stages import Stages
from enginesmith.core.signature import Signature
from enginesmith.core.targets import Backend, Device
from enginesmith.ipc.routes import Route
from enginesmith.ipc.runner_messages import Reply, Step
from enginesmith.tasks.serving import JpegDecoder, Prepared, TaskAnswer, TaskRequest

NOTHING_TO_FINISH = Prepared({}, None)


class Call(TaskRequest, kw_only=True):
    """A request, with the model that is to answer it. Every protocol translates to this."""

    model: str
    stages: Stages
    version: int | None = None
    build: str | None = None
    # 1 is the most urgent, and 0 the default.
    priority: int = 0
    step: Step | None = None
    # Refuses a model whose answer the protocol has no form for.
    require: Callable[[Signature], None] | None = None
    # False for the service's own runs, which count nowhere.
    is_traffic: bool = True
    # Takes each result of a pipeline that yields. Without it, they are joined in one answer.
    send_result: "Callable[[Answer], Awaitable[None]] | None" = None


class RunDescription(TypedDict):
    build: str
    backend: Backend
    device: Device
    profile: str
    batch_size: Annotated[int, Meta(description="The rows of the run that this request shared.")]


class Answer(TaskAnswer, kw_only=True):
    """An answer, with the engine that gave it. Every protocol translates from this."""

    version: int
    route: Route
    signature: Signature
    # The last one, if the request was split.
    run: Reply
    rows: int
    # It ends a stream whose results have gone to `send_result`, and has no outputs of its own.
    ends_stream: bool = False

    def describe_run(self) -> RunDescription:
        route = self.route
        assert route.build and route.backend and route.device  # noqa: PT018
        return {
            "build": route.build,
            "backend": route.backend,
            "device": route.device,
            "profile": self.run.profile,
            "batch_size": self.run.batch_size,
        }


Infer = Callable[[Call], Awaitable[Answer]]


def prepare(endpoint: Endpoint, call: Call, jpegs: JpegDecoder | None) -> Awaitable[Prepared]:
    server = endpoint.step_server if call.step else endpoint.server
    if call.require:
        call.require(endpoint.signature)
    if call.parameters:
        server.check_parameters(call)
    return server.prepare(call, jpegs)
