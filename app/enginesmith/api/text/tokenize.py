"""/tei/NAME/tokenize: shows the tokens that a model's tokenizer makes of texts."""

import asyncio
import itertools
import time
from typing import Annotated, TypedDict

from msgspec import Meta, Struct

from enginesmith.answering.tensor_output import to_json
from enginesmith.api.http.request import JSON, HttpRequest
from enginesmith.api.inference.endpoint import Endpoint
from enginesmith.api.services import Services
from enginesmith.api.text.calls import read_request, require_task, split_version
from enginesmith.core.errors import TooLarge, deadline_passed
from enginesmith.system.threads import WORKING_FOR, give_way, off_loop
from enginesmith.tasks.text.options import TOKEN_TASKS
from enginesmith.tasks.text.serve.reading import Texts, prompt_of
from enginesmith.tasks.text.serve.server import TextServer
from enginesmith.tasks.text.tokenizer import Tokenizer

# No text is cut here, and each token takes hundreds of bytes until the reply is written.
_MAX_CHARACTERS = 2**18
_BYTES_PER_CHARACTER = 128


class TeiTokenizeRequest(Struct):
    inputs: str | list[str]
    add_special_tokens: bool = True
    prompt_name: str | None = None


class TeiToken(TypedDict):
    id: int
    text: str
    special: bool
    start: Annotated[int | None, Meta(description="In bytes of UTF-8. Null for a special token.")]
    stop: int | None


async def handle_tokenize(services: Services, http: HttpRequest, model: str) -> None:
    request = await read_request(services, http, TeiTokenizeRequest, '{"inputs": ["a cat"]}')
    texts = [request.inputs] if isinstance(request.inputs, str) else request.inputs
    Texts(texts).check_size(services.settings)
    name, version = split_version(model)
    require_task(name, services.routes.route(name, version)[1].signature, *TOKEN_TASKS)
    WORKING_FOR.set(name)
    deadline = http.stages.started + services.settings.request_timeout_ms / 1000
    try:
        async with asyncio.timeout(deadline - time.monotonic()):
            version, _, endpoint = await services.supervisor.wait_until_ready(name, version)
            require_task(name, endpoint.signature, *TOKEN_TASKS)
            assert isinstance(endpoint, Endpoint)
            server = endpoint.server
            assert isinstance(server, TextServer)
            prompt = prompt_of(server.text, request.prompt_name)
            if (size := sum(len(prompt) + len(text) for text in texts)) > _MAX_CHARACTERS:
                message = f"/tokenize takes {_MAX_CHARACTERS} characters at a time. Send fewer."
                raise TooLarge(message)
            http.hold(_BYTES_PER_CHARACTER * size)
            tokenizer, _ = await server.tokenizing()
            rows = (_tokens(tokenizer, prompt + one, request.add_special_tokens) for one in texts)
            body = await off_loop(lambda: to_json(list(rows)))
    except TimeoutError:
        raise deadline_passed() from None
    await http.reply(200, body, JSON, [(b"enginesmith-version", b"%d" % version)])


def _tokens(tokenizer: Tokenizer, text: str, with_specials: bool) -> list[TeiToken]:
    """Lists the tokens in TEI's form, whose offsets count the bytes of UTF-8."""
    give_way()
    encoding = tokenizer.encode_with_offsets(text, with_specials)
    bytes_before = [0, *itertools.accumulate(len(character.encode()) for character in text)]
    parts = encoding.ids, encoding.tokens, encoding.special_tokens_mask, encoding.offsets
    return [
        {
            "id": number,
            "text": token if is_special else text[start:stop],
            "special": bool(is_special),
            "start": None if is_special else bytes_before[start],
            "stop": None if is_special else bytes_before[stop],
        }
        for number, token, is_special, (start, stop) in zip(*parts, strict=True)
    ]
