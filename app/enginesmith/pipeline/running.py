"""Runs a pipeline's `infer` for one request, whatever carries its calls."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, NoReturn

import msgspec

from enginesmith.answering.tensor_output import to_json
from enginesmith.core.errors import InvalidInput, ServiceError, out_of_memory
from enginesmith.core.names import quoted
from enginesmith.core.tensors import Arrays
from enginesmith.ipc.pipeline_messages import Problem
from enginesmith.pipeline import BadRequest, ModelError
from enginesmith.pipeline.source import Source, describe_error
from enginesmith.pipeline.values import (
    Value,
    WrongResult,
    as_input,
    as_outputs,
    join_results,
    plain,
)

log = logging.getLogger(__name__)

# Takes a model's name, its inputs, and further fields of /infer as JSON.
CallModel = Callable[[str, dict[str, Value], bytes], Awaitable[dict[str, Any]]]

_MESSAGE_CHARACTERS = 2000


class MissingInput(KeyError):
    pass


class Inputs(dict[str, Value]):
    """A request's inputs. To ask for one that it lacks refuses the request."""

    def __missing__(self, name: str) -> NoReturn:
        raise MissingInput(name)


@dataclass(frozen=True, slots=True)
class Model:
    """One of the models that a pipeline uses."""

    name: str
    _call: CallModel
    _options: bytes = b"{}"

    def options(self, **options: Any) -> "Model":
        """Returns the model with further fields of /infer, such as `outputs` or `threshold`."""
        return Model(self.name, self._call, to_json(msgspec.json.decode(self._options) | options))

    def __call__(self, /, *unnamed: object, **inputs: Any) -> Awaitable[dict[str, Any]]:
        if unnamed:
            raise TypeError(f"give the inputs by name, as in models[{self.name!r}](x=array)")
        values = {plain(name): as_input(name, value) for name, value in inputs.items()}
        return self._call(self.name, values, self._options)


class Models(Mapping[str, Model]):
    def __init__(self, uses: Mapping[str, int], call: CallModel) -> None:
        self._uses, self._call = uses, call

    def __getitem__(self, name: str) -> Model:
        if name not in self._uses:
            raise KeyError(f"{name!r} is not in its uses: {quoted(self._uses) or 'none'}")
        return Model(plain(name), self._call)

    def __iter__(self) -> Iterator[str]:
        return iter(self._uses)

    def __len__(self) -> int:
        return len(self._uses)


async def run_pipeline(
    source: Source,
    inputs: Mapping[str, Value],
    call: CallModel,
    send: Callable[[Arrays], Awaitable[None]] | None,
) -> Arrays | None:
    """Returns the reply's outputs, or None if `send` has taken each result of a stream."""
    pipeline = source.pipeline
    running = source.infer(Inputs(inputs), Models(pipeline.uses, call))
    if not pipeline.streams:
        return as_outputs(await running, pipeline)
    results = []
    async with aclosing(running):
        async for result in running:
            outputs = as_outputs(result, pipeline)
            if send:
                await send(outputs)
            else:
                results.append({name: array.copy() for name, array in outputs.items()})
                await asyncio.sleep(0)  # Or an endless one could never be cancelled.
    return None if send else join_results(results, pipeline)


def as_problem(error: BaseException, source: Source) -> Problem:
    """Says what the client gets for an exception, and logs one that is the pipeline's fault."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, MissingInput):
        error = InvalidInput(f"Input '{str(error.args[0])[:80]}' is missing.", "missing_input")
    elif isinstance(error, BadRequest):
        error = InvalidInput(str(error))
    elif isinstance(error, MemoryError):
        log.error("The pipeline ran out of memory", exc_info=error)
        error = out_of_memory("the pipeline passed ENGINESMITH_PIPELINE_MEMORY_MB")
    if isinstance(error, ServiceError | ModelError):
        return Problem(error.status, error.code, _sendable(str(error)))
    log.error("The pipeline failed", exc_info=error)
    cause = str(error) if isinstance(error, WrongResult) else describe_error(error, source.path)
    return Problem(500, "pipeline_failed", _sendable(f"The pipeline failed. {cause}"))


def _sendable(text: str) -> str:
    return text[:_MESSAGE_CHARACTERS].encode(errors="replace").decode()
