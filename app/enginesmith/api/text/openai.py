"""OpenAI's embeddings and models, and reranking as Cohere, Jina and vLLM spell it."""

import base64
from typing import Annotated, Any, Literal, NotRequired, TypedDict

from fastapi import APIRouter
from msgspec import Meta, Struct
from pydantic import BaseModel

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
from enginesmith.core.errors import InvalidInput
from enginesmith.core.tensors import Array
from enginesmith.tasks.text.options import TEXT_TASKS
from enginesmith.tasks.text.serve.answers import finite_rows, ranking
from enginesmith.tasks.text.serve.reading import Texts, texts_or_tokens
from enginesmith.tasks.text.spec import FAMILY, TextModel, TextParameters

TAG = "Text"
router = APIRouter(prefix="/v1", tags=[TAG])

Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]


class EmbeddingsRequest(Struct):
    model: str
    input: str | list[str | int | list[int]]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Count | None = None
    truncate: bool | None = None
    prompt_name: str | None = None
    input_type: Annotated[str, Meta(description="The same as prompt_name.")] | None = None

    def prompt(self) -> str | None:
        if self.prompt_name and self.input_type and self.prompt_name != self.input_type:
            message = "prompt_name and input_type both name the prompt, and differ. Keep one."
            raise InvalidInput(message, "invalid_request")
        return self.prompt_name or self.input_type


class Document(Struct):
    text: str


class RerankRequest(Struct):
    model: str
    query: str
    documents: list[str | Document]
    top_n: Count | None = None
    return_documents: bool | None = None
    truncate: bool | None = None
    max_tokens_per_doc: Count | None = None
    prompt_name: str | None = None


class Embedding(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: Annotated[list[float] | str, Meta(description="As base64: little-endian float32.")]


class TokenUsage(TypedDict):
    total_tokens: Annotated[int, Meta(description="After cutting, with the special tokens.")]
    prompt_tokens: NotRequired[int]


class EmbeddingsReply(TypedDict):
    object: Literal["list"]
    data: list[Embedding]
    model: str
    usage: TokenUsage


class DocumentReply(TypedDict):
    text: str


class RerankResult(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[DocumentReply]


class RerankReply(TypedDict):
    model: str
    results: Annotated[list[RerankResult], Meta(description="Best first.")]
    usage: TokenUsage


class TextModelEntry(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "enginesmith"


class TextModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[TextModelEntry]


async def handle_embeddings(services: Services, http: HttpRequest) -> None:
    example = '{"model": "NAME", "input": ["a cat", "a dog"]}'
    request = await read_request(services, http, EmbeddingsRequest, example)

    def written(row: Array) -> Any:
        return base64.b64encode(row.data).decode() if request.encoding_format == "base64" else row

    async def write(text: TextModel, answer: Answer) -> EmbeddingsReply:
        data = await json_list(
            Embedding(object="embedding", index=index, embedding=written(row))
            for index, row in enumerate(finite_rows(text, answer.outputs))
        )
        usage = TokenUsage(prompt_tokens=answer.tokens, total_tokens=answer.tokens)
        return {"object": "list", "data": data, "model": request.model.strip(), "usage": usage}

    texts = Texts(texts_or_tokens(request.input, "input"))
    asked = TextParameters(
        truncate=request.truncate, dimensions=request.dimensions, prompt_name=request.prompt()
    )
    await answer_texts(services, http, request.model, ("embed",), texts, asked, write)


async def handle_rerank(services: Services, http: HttpRequest) -> None:
    example = '{"model": "NAME", "query": "a pet", "documents": ["a cat", "a car"]}'
    request = await read_request(services, http, RerankRequest, example)
    documents = [one if isinstance(one, str) else one.text for one in request.documents]

    async def write(text: TextModel, answer: Answer) -> RerankReply:
        ranked = ranking(text, answer.outputs)[: request.top_n]
        results = [RerankResult(index=index, relevance_score=score) for index, score in ranked]
        for result in results if request.return_documents else ():
            result["document"] = {"text": documents[result["index"]]}
        return {
            "model": request.model.strip(),
            "results": results,
            "usage": {"total_tokens": answer.tokens},
        }

    texts = Texts([(request.query, document) for document in documents], request.max_tokens_per_doc)
    asked = TextParameters(truncate=request.truncate, prompt_name=request.prompt_name)
    await answer_texts(services, http, request.model, ("rerank",), texts, asked, write)


@router.get("/models")
async def list_text_models(services: Provided) -> TextModelList:
    """Lists the models whose live version takes text."""
    live = {
        name: routes.versions[routes.live_version].signature
        for name, routes in sorted(services.routes.models.items())
        if routes.live_version
    }
    names = (name for name, signature in live.items() if signature and FAMILY.owns(signature))
    return TextModelList(data=[_entry(services, name) for name in names])


@router.get("/models/{name}")
async def get_text_model(services: Provided, name: str) -> TextModelEntry:
    """Describes one model that takes text."""
    name, version = split_version(name)
    require_task(name, services.routes.route(name, version)[1].signature, *TEXT_TASKS)
    return _entry(services, name)


def _entry(services: Services, name: str) -> TextModelEntry:
    return TextModelEntry(id=name, created=services.routes.models[name].created)
