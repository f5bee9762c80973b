"""/tei/NAME: the routes of Text Embeddings Inference, for one model."""

import re
from typing import Any, Literal, NotRequired, TypedDict

from fastapi import APIRouter, Response
from msgspec import Struct
from pydantic import BaseModel

from enginesmith import __version__
from enginesmith.api.http.request import HttpRequest
from enginesmith.api.inference.call import Answer
from enginesmith.api.services import Provided, Services
from enginesmith.api.text.calls import (
    answer_texts,
    json_list,
    read_request,
    require_task,
    split_version,
)
from enginesmith.api.text.openai import TAG, Count
from enginesmith.api.text.tokenize import handle_tokenize
from enginesmith.core.errors import InvalidInput, Unavailable
from enginesmith.ipc.routes import Route
from enginesmith.tasks.text.options import TOKEN_TASKS, Side, TokenTask
from enginesmith.tasks.text.serve.answers import class_names, finite_rows, ranking, scores
from enginesmith.tasks.text.serve.batches import BATCH_TOKENS
from enginesmith.tasks.text.serve.reading import Texts, texts_or_pairs, texts_or_tokens
from enginesmith.tasks.text.spec import FAMILY, TextModel, TextParameters

# The bare path serves the model's own task, which Hugging Face's clients rely on.
TEI_PATH = re.compile(r"/tei/(?P<model>[^/]+)(/(?P<route>embed|rerank|predict|tokenize))?/?")
router = APIRouter(prefix="/tei/{name}", tags=[TAG])

Kind = Literal["embedding", "reranker", "classifier"]
_KINDS: dict[TokenTask, Kind] = {
    "embed": "embedding",
    "rerank": "reranker",
    "classify": "classifier",
    "entities": "classifier",
}
_SIDES: dict[str, Side] = {"Left": "left", "left": "left", "Right": "right", "right": "right"}
_DTYPES = {"fp16": "float16", "int8": "int8", "model": "float32"}


class _TextRequest(Struct, kw_only=True):
    truncate: bool | None = None
    truncation_direction: Literal["Left", "Right", "left", "right"] | None = None
    prompt_name: str | None = None

    def parameters(self, **more: Any) -> TextParameters:
        side = _SIDES.get(self.truncation_direction or "")
        return TextParameters(self.truncate, side, prompt_name=self.prompt_name, **more)


class TeiEmbedRequest(_TextRequest):
    inputs: str | list[str | int | list[int]]
    normalize: bool = True
    dimensions: Count | None = None


class TeiRerankRequest(_TextRequest):
    query: str
    texts: list[str]
    raw_scores: bool = False
    return_text: bool = False


class TeiPredictRequest(_TextRequest):
    inputs: str | list[str | list[str]]
    raw_scores: bool = False


class TeiRank(TypedDict):
    index: int
    score: float
    text: NotRequired[str]


class TeiPrediction(TypedDict):
    score: float
    label: str


class TeiInfo(BaseModel):
    model_id: str
    model_sha: str | None
    model_dtype: str
    served_model_name: str
    model_type: dict[Kind, dict[str, Any]]
    max_concurrent_requests: int
    max_input_length: int
    max_batch_tokens: int
    max_batch_requests: int | None = None
    max_client_batch_size: int
    auto_truncate: bool = True
    tokenization_workers: int = 1
    version: str = __version__
    sha: str | None = None
    docker_label: str | None = None


async def handle_tei(services: Services, http: HttpRequest) -> None:
    path = TEI_PATH.fullmatch(http.path)
    assert path is not None
    route = path["route"] or _served(services, path["model"])[1].task
    handle = {"embed": _embed, "rerank": _rerank, "tokenize": handle_tokenize}.get(route, _predict)
    await handle(services, http, path["model"])


async def _embed(services: Services, http: HttpRequest, model: str) -> None:
    request = await read_request(services, http, TeiEmbedRequest, '{"inputs": ["a cat"]}')

    async def write(text: TextModel, answer: Answer) -> object:
        return await json_list(finite_rows(text, answer.outputs))

    texts = Texts(texts_or_tokens(request.inputs, "inputs"))
    asked = request.parameters(normalize=request.normalize, dimensions=request.dimensions)
    await answer_texts(services, http, model, ("embed",), texts, asked, write)


async def _rerank(services: Services, http: HttpRequest, model: str) -> None:
    example = '{"query": "a pet", "texts": ["a cat", "a car"]}'
    request = await read_request(services, http, TeiRerankRequest, example)

    async def write(text: TextModel, answer: Answer) -> list[TeiRank]:
        ranked = ranking(text, answer.outputs, request.raw_scores)
        ranks = [TeiRank(index=index, score=score) for index, score in ranked]
        for rank in ranks if request.return_text else ():
            rank["text"] = request.texts[rank["index"]]
        return ranks

    texts = Texts([(request.query, text) for text in request.texts])
    await answer_texts(services, http, model, ("rerank",), texts, request.parameters(), write)


async def _predict(services: Services, http: HttpRequest, model: str) -> None:
    example = '{"inputs": "a text"} or, for several, {"inputs": [["a text"], ["another"]]}'
    request = await read_request(services, http, TeiPredictRequest, example)
    inputs = request.inputs
    # A flat list is one text or one pair, never a batch.
    is_batch = isinstance(inputs, list) and not (inputs and isinstance(inputs[0], str))
    if not is_batch and isinstance(inputs, list) and len(inputs) > 2:
        message = f"A flat list in 'inputs' is one pair of texts. A request looks like {example}"
        raise InvalidInput(message, "invalid_request")

    async def write(text: TextModel, answer: Answer) -> object:
        labels = class_names(text, answer.signature)
        rows = (
            [
                TeiPrediction(score=score, label=label)
                for score, label in sorted(zip(row.tolist(), labels, strict=True), reverse=True)
            ]
            for row in scores(text, answer.outputs, request.raw_scores)
        )
        return await json_list(rows) if is_batch else next(rows)

    texts = Texts(texts_or_pairs(inputs if is_batch else [inputs], "inputs"))
    await answer_texts(
        services, http, model, ("classify", "rerank"), texts, request.parameters(), write
    )


@router.get("/info")
async def get_tei_info(services: Provided, name: str) -> TeiInfo:
    """Describes the model and its limits, as Text Embeddings Inference tells them."""
    route, text = _served(services, name)
    assert route.signature is not None
    model, _ = split_version(name)
    labels = dict(enumerate(class_names(text, route.signature))) if text.task != "embed" else {}
    classes = {"id2label": labels, "label2id": {label: n for n, label in labels.items()}}
    pooling = {"pooling": "last_token" if text.pooling == "last" else text.pooling or "mean"}
    return TeiInfo(
        model_id=model,
        model_sha=route.build,
        model_dtype=_DTYPES[route.precision or "model"],
        served_model_name=model,
        model_type={_KINDS[text.task]: pooling if text.task == "embed" else classes},
        max_concurrent_requests=services.settings.max_queue,
        max_input_length=text.max_length,
        max_batch_tokens=max(BATCH_TOKENS[route.device or "cpu"], text.max_length),
        max_client_batch_size=services.settings.max_texts,
    )


@router.get("/health", response_class=Response)
async def get_tei_health(services: Provided, name: str) -> None:
    """Answers 200 if this host can answer for the model."""
    route, _ = _served(services, name)
    if route.state == "unavailable":
        raise Unavailable(f"'{name}' cannot be served. {route.reason}", "cannot_run_here")


def _served(services: Services, model: str) -> tuple[Route, TextModel]:
    name, version = split_version(model)
    _, route = services.routes.route(name, version)
    require_task(name, route.signature, *TOKEN_TASKS)
    assert route.signature is not None
    return route, FAMILY.stored(route.signature)
