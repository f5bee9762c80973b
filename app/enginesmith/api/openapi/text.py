"""The routes that take text, which bypass the framework. The classes here only describe replies."""

from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from enginesmith.api.openapi.parts import JSON, Json, header, media, parameter, ref
from enginesmith.api.text import openai, tei, tokenize


class Embedding(Struct):
    object: Literal["embedding"]
    index: int
    embedding: Annotated[list[float] | str, Meta(description="As base64: little-endian float32.")]


class TokenUsage(Struct):
    total_tokens: Annotated[int, Meta(description="After cutting, with the special tokens.")]
    prompt_tokens: int | UnsetType = UNSET


class EmbeddingsReply(Struct):
    object: Literal["list"]
    model: str
    data: list[Embedding]
    usage: TokenUsage


class RerankResult(Struct):
    index: int
    relevance_score: float
    document: openai.Document | UnsetType = UNSET


class RerankReply(Struct):
    model: str
    results: Annotated[list[RerankResult], Meta(description="Best first.")]
    usage: TokenUsage


class TeiRank(Struct):
    index: int
    score: float
    text: str | UnsetType = UNSET


class TeiPrediction(Struct):
    label: str
    score: float


class TeiToken(Struct):
    id: int
    text: str
    special: bool
    start: Annotated[int | None, Meta(description="In bytes of UTF-8. Null for a special token.")]
    stop: int | None


STRUCTS = (
    *(tokenize.TeiTokenizeRequest, TeiToken),
    *(openai.EmbeddingsRequest, EmbeddingsReply, openai.RerankRequest, RerankReply),
    *(tei.TeiEmbedRequest, tei.TeiRerankRequest, TeiRank, tei.TeiPredictRequest, TeiPrediction),
)

_TEXTS = ["A cat sleeps on the sofa.", "The train is late."]
_QUERY = "Where is the cat?"


def _list(items: Json) -> Json:
    return {"type": "array", "items": items}


def _post(name: str, summary: str, request: Json, example: Json, reply: Json) -> Json:
    version = {"Enginesmith-Version": header("The version that answered.", {"type": "integer"})}
    answer = {"description": "The answer.", "headers": version, "content": {JSON: media(reply)}}
    operation: Json = {
        "tags": [openai.TAG],
        "operationId": name,
        "summary": summary,
        "description": 'Name a version as `NAME:3`. Long text is cut, unless `"truncate": false`.',
        "requestBody": {"required": True, "content": {JSON: media(request, example)}},
        "responses": {"200": answer},
    }
    if name.startswith("tei_"):
        operation["parameters"] = [parameter("name", "path", "The model's name.")]
    return {"post": operation}


def paths() -> Json:
    classes = _list(ref("TeiPrediction"))
    own: dict[str, tuple[Json, Json, Json]] = {
        "embed": (ref("TeiEmbedRequest"), {"inputs": _TEXTS}, _list(_list({"type": "number"}))),
        "rerank": (
            ref("TeiRerankRequest"),
            {"query": _QUERY, "texts": _TEXTS},
            _list(ref("TeiRank")),
        ),
        "predict": (
            ref("TeiPredictRequest"),
            {"inputs": _TEXTS[0]},
            {"anyOf": [classes, _list(classes)]},
        ),
    }
    example = {"model": "reranker", "query": _QUERY, "documents": _TEXTS, "top_n": 1}
    rerank = ref("RerankRequest"), example, ref("RerankReply")
    requests, examples, replies = zip(*own.values(), strict=True)
    return {
        "/v1/embeddings": _post(
            "embeddings",
            "Embed, as OpenAI does",
            ref("EmbeddingsRequest"),
            {"model": "minilm", "input": _TEXTS},
            ref("EmbeddingsReply"),
        ),
        "/v1/rerank": _post("rerank", "Rank documents against a query", *rerank),
        "/v2/rerank": _post("rerank_v2", "The same, for Cohere's ClientV2", *rerank),
        "/tei/{name}/tokenize": _post(
            "tei_tokenize",
            "Show the tokens of texts, as TEI does",
            ref("TeiTokenizeRequest"),
            {"inputs": _TEXTS},
            _list(_list(ref("TeiToken"))),
        ),
        **{
            f"/tei/{{name}}/{route}": _post(f"tei_{route}", f"{route.title()}, as TEI does", *parts)
            for route, parts in own.items()
        },
        "/tei/{name}": _post(
            "tei_task",
            "The model's own task",
            {"anyOf": list(requests)},
            examples[0],
            {"anyOf": list(replies)},
        ),
    }
