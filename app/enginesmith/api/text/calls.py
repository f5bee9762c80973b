"""What the routes for text share on the way to `infer`."""

import asyncio
import itertools
import re
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar, cast

import msgspec
import orjson

from enginesmith.answering.tensor_output import to_json
from enginesmith.api.codecs.json_body import read_json, read_naming_model
from enginesmith.api.http.request import JSON, HttpRequest
from enginesmith.api.inference.call import Answer, Call
from enginesmith.api.inference.path import infer
from enginesmith.api.services import Services
from enginesmith.core.errors import InvalidInput, TooLarge
from enginesmith.core.fixes import advise, joined
from enginesmith.core.signature import Signature
from enginesmith.system.threads import LARGE_BYTES, off_loop_if
from enginesmith.tasks.text.options import TokenTask
from enginesmith.tasks.text.serve.reading import Texts, text_too_large
from enginesmith.tasks.text.spec import FAMILY, TEXT_INPUT, TextModel, TextParameters, takes_text

T = TypeVar("T")

# Of 1,024 floats each, these take a few milliseconds to write.
_ROWS_AT_ONCE = 64
_VERSIONED = re.compile(r"(.+):([0-9]{1,9})")
_ROUTES: dict[TokenTask, str] = {
    "embed": "/v1/embeddings",
    "rerank": "/v1/rerank",
    "classify": "/tei/NAME/predict or /infer",
    "entities": "/infer",
}


async def read_request(services: Services, http: HttpRequest, kind: type[T], example: str) -> T:
    settings = services.settings
    limit = settings.max_text_bytes
    try:
        body = await http.read_body(limit, settings.request_timeout_ms / 1000)
    except TooLarge:
        raise text_too_large(limit) from None
    return await off_loop_if(
        len(body) > LARGE_BYTES,
        lambda: read_naming_model(read_json(body, arrays=False), kind, example, http.stages),
    )


def split_version(model: str) -> tuple[str, int | None]:
    """Splits `minilm:3`, as these protocols have no field for a version."""
    found = _VERSIONED.fullmatch(model := model.strip())
    return (found[1], int(found[2])) if found else (model, None)


def require_task(name: str, signature: Signature | None, *tasks: TokenTask) -> None:
    if signature is None or not takes_text(signature):
        words = "Upload it with {} and {}, or send tensors to /infer."
        fix = advise(words, tokenizer="@tokenizer.json", task=tasks[0])
        raise InvalidInput(joined(f"Model '{name}' takes no text.", fix), "wrong_task")
    if (task := signature.task["task"]) not in tasks:
        message = f"Model '{name}' has task={task}, and this request needs {tasks[0]}."
        raise InvalidInput(f"{message} Use {_ROUTES[task]}.", "wrong_task")


async def answer_texts(
    services: Services,
    http: HttpRequest,
    model: str,
    tasks: tuple[TokenTask, ...],
    texts: Texts,
    parameters: TextParameters,
    write: Callable[[TextModel, Answer], Awaitable[object]],
) -> None:
    """Asks a model with one of `tasks`, and replies with the document that `write` makes."""
    name, version = split_version(model)

    async def encode(answer: Answer) -> tuple[bytes, int]:
        return to_json(await write(FAMILY.stored(answer.signature), answer)), answer.version

    call = Call(
        model=name,
        version=version,
        inputs={TEXT_INPUT: texts},
        parameters=msgspec.to_builtins(parameters),
        stages=http.stages,
        deadline=http.stages.started + services.settings.request_timeout_ms / 1000,
        hold=http.hold,
        require=lambda signature: require_task(name, signature, *tasks),
    )
    body, answered = await infer(services, call, encode)
    await http.reply(200, body, JSON, [(b"enginesmith-version", b"%d" % answered)])


async def json_list(items: Iterable[T]) -> list[T]:
    """Writes a list in steps, between which other requests are served.

    The result is JSON already, and serves only as a part of a reply.
    """
    remaining, parts = iter(items), []
    while step := list(itertools.islice(remaining, _ROWS_AT_ONCE)):
        parts.append(to_json(step)[1:-1])
        if len(step) == _ROWS_AT_ONCE:
            await asyncio.sleep(0)
    return cast(list[T], orjson.Fragment(b"[%b]" % b",".join(parts)))
