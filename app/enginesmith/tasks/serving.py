"""What serving asks of a task. Each family's `serve.server` fills this in, as `SERVER`."""

from collections.abc import Awaitable, Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any, ClassVar, Protocol

from msgspec import Struct, field

from enginesmith.core.errors import InvalidInput
from enginesmith.core.fixes import advise, joined
from enginesmith.core.labels import is_classifier
from enginesmith.core.resizing import Resize
from enginesmith.core.signature import Signature, check_input_names
from enginesmith.core.targets import Device
from enginesmith.core.tensors import Array, Arrays, TensorSpec
from enginesmith.system.settings import Settings
from enginesmith.system.threads import off_loop
from enginesmith.tasks import FAMILIES, import_part
from enginesmith.tasks.comparing import TaskComparer
from enginesmith.tasks.family import parameter_owners

# A file's bytes, or those in base64.
File = bytes | bytearray | str
# A list holds rows that cannot share a tensor. They run apart, and their outputs are joined.
Inputs = Arrays | list[Arrays]
# A tensor, a file, or a list of files.
AsSent = Array | bytes | list[bytes]

# Stands for the name of a model's only required input.
ONLY_INPUT = "\0"

_OWNERS = parameter_owners()
_read_parameters, _NO_PARAMETERS = attrgetter(*_OWNERS), (None,) * len(_OWNERS)


class SentInput:
    """One input as its protocol brought it. The task decides which way to read it."""

    __slots__ = ()

    # If it is the request's only picture, it need not have the input's name.
    may_have_any_name: ClassVar[bool] = False

    def tensor(self, spec: TensorSpec, signature: Signature) -> Array:
        """Reads it as an array of the input's type."""
        raise NotImplementedError

    def files(self, name: str, are_expected: bool) -> Sequence[File] | None:
        """Returns the files that it holds. Only where they `are_expected` may it guess so."""
        return None

    def strings(self, name: str) -> Any:
        """Returns it as a string or nested lists, or None if this form cannot hold text."""
        return None

    def as_sent(self, name: str, are_files_expected: bool) -> AsSent:
        """Reads it for a pipeline, as the type that the request gives it."""
        raise NotImplementedError


def uncounted(size: int) -> None:
    """Stands in for `hold` in the service's own requests, which are few."""


class TaskRequest(Struct, kw_only=True):
    """What a client asks of a model, whichever protocol brought it."""

    inputs: Mapping[str, SentInput]
    # On the monotonic clock.
    deadline: float
    # Counts bytes against the memory budget until the request ends.
    hold: Callable[[int], None] = uncounted
    # Those of `Family.parameters` that it states.
    parameters: Mapping[str, Any] = field(default_factory=dict)
    outputs: Sequence[str] | None = None
    profile: str | None = None
    top_k: int | None = None
    # Reading its inputs would hold up the event loop.
    is_large: bool = False
    # Its reply can hold only tensors, so work on `TaskAnswer.fields` is mostly lost.
    is_for_tensors: bool = False


class TaskAnswer(Struct, kw_only=True):
    """What a model answers, for any protocol to encode."""

    outputs: Arrays
    # What it says beside the tensors, such as `detections`: a JSON value for each row.
    fields: dict[str, Sequence[object]] = field(default_factory=dict)
    # The fields say what the outputs mean, so a reply for people can leave the outputs out.
    is_interpreted: bool = False
    # The number that the model read, if it took text.
    tokens: int = 0


class Prepared(Struct):
    """A request that is ready for the engine."""

    inputs: Inputs
    # None stands for all.
    outputs: Sequence[str] | None
    # Turns the engine's outputs into the task's answer, in place.
    finish: Callable[[TaskAnswer], Awaitable[None]] | None = None


class JpegDecoder(Protocol):
    async def decode(
        self, file: bytes | bytearray, resize: Resize, deadline: float
    ) -> Array | None:
        """Decodes a JPEG on the GPU. Returns None if the CPU must do it."""


@dataclass(frozen=True)
class ServedModel:
    """The part of a loaded build that a task may use."""

    signature: Signature
    device: Device
    settings: Settings
    # Gives a stored file's path from its SHA-256 and size. It may block.
    fetch: Callable[[str, int], Path]


class TaskServer:
    """Serves a model that takes and gives plain tensors. A family overrides `prepare`."""

    comparer: ClassVar[TaskComparer] = TaskComparer()

    def __init__(self, model: ServedModel) -> None:
        self.model = model
        self.signature = model.signature
        self._input_names = {spec.name for spec in model.signature.inputs}

    async def prepare(self, request: TaskRequest, jpegs: JpegDecoder | None) -> Prepared:
        """Makes the engine's inputs, or raises InvalidInput."""
        if request.is_large:
            return Prepared(await off_loop(self.read_tensors, request.inputs), request.outputs)
        return Prepared(self.read_tensors(request.inputs), request.outputs)

    def check_parameters(self, request: TaskRequest) -> None:
        for name in request.parameters:
            if all(family.name != self.signature.family for family in _OWNERS[name]):
                serves = " or ".join(family.serves for family in _OWNERS[name])
                message = f"{name} only serves a model that {serves}. Drop it."
                raise InvalidInput(message, "invalid_request")

    def read_tensors(
        self, inputs: Mapping[str, SentInput], apart_from: Container[str] = ()
    ) -> Arrays:
        """Checks the names of all `inputs`, and reads those that are not `apart_from`."""
        signature = self.signature
        if ONLY_INPUT in inputs:
            inputs = {only_input(signature): inputs[ONLY_INPUT]}
        try:
            if inputs.keys() != self._input_names:
                check_input_names(signature, inputs)
            return {
                spec.name: inputs[spec.name].tensor(spec, signature)
                for spec in signature.inputs
                if spec.name in inputs and spec.name not in apart_from
            }
        except InvalidInput:
            self._refuse_stray_pictures(inputs)
            raise

    def _refuse_stray_pictures(self, inputs: Mapping[str, SentInput]) -> None:
        """Names the likely cause, where a model got a picture for an input that takes none."""
        images, known = self.signature.images, self._input_names
        for name, sent in inputs.items():
            if name not in images and (name in known or not images) and sent.files(name, False):
                raise _not_an_image(name, self.signature)


def server_types() -> dict[str | None, type[TaskServer]]:
    """Imports every family's server. They are keyed by `Signature.family`."""
    return {None: TaskServer} | {one: import_part(one, "serve.server").SERVER for one in FAMILIES}


def stated_parameters(request: object) -> dict[str, Any]:
    """Takes the tasks' parameters from a request whose type is made `with_task_parameters`."""
    if _read_parameters(request) == _NO_PARAMETERS:
        return {}
    return {name: value for name in _OWNERS if (value := getattr(request, name)) is not None}


def only_input(signature: Signature) -> str:
    required = [spec.name for spec in signature.inputs if not spec.optional]
    if len(required) != 1:
        message = f"A raw body is one input, but the model has {len(required)}. List them in JSON."
        raise InvalidInput(message, "invalid_binary_data")
    return required[0]


def _not_an_image(name: str, signature: Signature) -> InvalidInput:
    # A crop is advised only for a classifier, as it would lose part of any other answer.
    fix = advise("Upload or rebuild it with {}.", image="imagenet")
    if not is_classifier(signature.outputs):
        words = (
            "Upload or rebuild it with {} for a detector, or else {} and its size, mean and std."
        )
        fix = advise(words, task="detect", image='{"fit": "letterbox"}')
    cause = f"'{name[:80]}' is a picture, but the model has no such image input."
    return InvalidInput(
        joined(cause, fix, "Or send the tensor as .npy."),
        "not_an_image_input",
        input=name[:80],
    )
