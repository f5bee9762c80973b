"""What the routes for text share on the way to `infer`."""

import re
from collections.abc import Awaitable, Callable
from typing import TypeVar

from enginesmith.api.codecs.json_body import read_as, read_json
from enginesmith.api.codecs.tensor_output import to_json
from enginesmith.api.http.request import JSON, HttpRequest
from enginesmith.api.inference.call import Answer, Call, infer
from enginesmith.api.inference.running import Inputs
from enginesmith.api.services import Services
from enginesmith.core.errors import InvalidInput, TooLarge
from enginesmith.core.signature import Signature
from enginesmith.system.threads import LARGE_BYTES, off_loop_if
from enginesmith.tasks.text.serve.reading import TextReader, Texts, text_too_large
from enginesmith.tasks.text.spec import NORM, TextModel, TextTask

T = TypeVar("T")

_VERSIONED = re.compile(r"(.+):([0-9]{1,9})")
_ROUTES: dict[TextTask, str] = {
    "embed": "/v1/embeddings",
    "rerank": "/v1/rerank",
    "classify": "/tei/NAME/predict or /infer",
}


async def read_request(services: Services, http: HttpRequest, kind: type[T], example: str) -> T:
    settings = services.settings
    limit = settings.max_text_bytes
    try:
        body = await http.read_body(limit, settings.request_timeout_ms / 1000)
    except TooLarge:
        raise text_too_large(limit) from None
    return await off_loop_if(
        len(body) > LARGE_BYTES, lambda: read_as(read_json(body, arrays=False), kind, example)
    )


def split_version(model: str) -> tuple[str, int | None]:
    """These protocols have no field for a version, so it follows the name: `minilm:3`."""
    found = _VERSIONED.fullmatch(model := model.strip())
    return (found[1], int(found[2])) if found else (model, None)


def text_model(name: str, signature: Signature | None, *tasks: TextTask) -> TextModel:
    text = signature.text if signature else None
    if text is None:
        raise InvalidInput(
            f"Model '{name}' takes no text. Upload it with -F tokenizer=@tokenizer.json "
            f"-F task={tasks[0]}, or send tensors to /infer.",
            "wrong_task",
        )
    if text.task not in tasks:
        message = f"Model '{name}' has task={text.task}, and this request needs {tasks[0]}."
        raise InvalidInput(f"{message} Use {_ROUTES[text.task]}.", "wrong_task")
    return text


async def answer_texts(
    services: Services,
    http: HttpRequest,
    model: str,
    tasks: tuple[TextTask, ...],
    texts: Texts,
    write: Callable[[Answer, int], Awaitable[object]],
    dimensions: int | None = None,
    wants_norm: bool = False,
) -> None:
    """`write` makes the reply's document from the answer and the number of tokens."""
    name, version = split_version(model)

    def read_inputs(signature: Signature) -> Awaitable[Inputs]:
        text = text_model(name, signature, *tasks)
        if dimensions and dimensions > text.width:
            message = f"dimensions is {dimensions}, but this model's vectors have {text.width}."
            raise InvalidInput(message, "invalid_request")
        call.outputs = (text.output, NORM) if wants_norm and text.normalize else (text.output,)
        return reader.read(signature)

    async def encode(answer: Answer) -> tuple[bytes, int]:
        return to_json(await write(answer, reader.put_in_order(answer))), answer.version

    deadline = http.started + services.settings.request_timeout_ms / 1000
    call = Call(name, http.started, deadline, version)
    reader = TextReader(services, call, texts)
    body, answered = await infer(services.link, call, read_inputs, encode)
    await http.reply(200, body, JSON, [(b"enginesmith-version", b"%d" % answered)])
