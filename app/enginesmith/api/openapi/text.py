"""Describes the routes that take text, which bypass the framework."""

from enginesmith.api.openapi.inference import operation
from enginesmith.api.openapi.parts import (
    JSON,
    Json,
    header,
    media,
    parameter,
    schema_of,
)
from enginesmith.api.text import openai, tei, tokenize

_TEXTS = ["A cat sleeps on the sofa.", "The train is late."]
_QUERY = "Where is the cat?"
_ABOUT = 'Name a version as `NAME:3`. Long text is cut, unless `"truncate": false`.'
_VERSION = {"Enginesmith-Version": header("The version that answered.", {"type": "integer"})}


def _either(*kinds: object) -> Json:
    return {"anyOf": [*map(schema_of, kinds)]}


def _post(name: str, summary: str, request: Json, example: Json, reply: Json) -> Json:
    answer = {"description": "The answer.", "headers": _VERSION, "content": {JSON: media(reply)}}
    post = operation(name, openai.TAG, summary, _ABOUT, {JSON: media(request, example)}, answer)
    if name.startswith("tei_"):
        post["parameters"] = [parameter("name", "path", "The model's name.")]
    return {"post": post}


def paths() -> Json:
    vectors, ranks = list[list[float]], list[tei.TeiRank]
    classes = (list[tei.TeiPrediction], list[list[tei.TeiPrediction]])
    example = {"model": "reranker", "query": _QUERY, "documents": _TEXTS, "top_n": 1}
    rerank = schema_of(openai.RerankRequest), example, schema_of(openai.RerankReply)
    return {
        "/v1/embeddings": _post(
            "embeddings",
            "Embed, as OpenAI does",
            schema_of(openai.EmbeddingsRequest),
            {"model": "minilm", "input": _TEXTS},
            schema_of(openai.EmbeddingsReply),
        ),
        "/v1/rerank": _post("rerank", "Rank documents against a query", *rerank),
        "/v2/rerank": _post("rerank_v2", "The same, for Cohere's ClientV2", *rerank),
        "/tei/{name}/tokenize": _post(
            "tei_tokenize",
            "Show the tokens of texts, as TEI does",
            schema_of(tokenize.TeiTokenizeRequest),
            {"inputs": _TEXTS},
            schema_of(list[list[tokenize.TeiToken]]),
        ),
        "/tei/{name}/embed": _post(
            "tei_embed",
            "Embed, as TEI does",
            schema_of(tei.TeiEmbedRequest),
            {"inputs": _TEXTS},
            schema_of(vectors),
        ),
        "/tei/{name}/rerank": _post(
            "tei_rerank",
            "Rerank, as TEI does",
            schema_of(tei.TeiRerankRequest),
            {"query": _QUERY, "texts": _TEXTS},
            schema_of(ranks),
        ),
        "/tei/{name}/predict": _post(
            "tei_predict",
            "Predict, as TEI does",
            schema_of(tei.TeiPredictRequest),
            {"inputs": _TEXTS[0]},
            _either(*classes),
        ),
        "/tei/{name}": _post(
            "tei_task",
            "The model's own task",
            _either(tei.TeiEmbedRequest, tei.TeiRerankRequest, tei.TeiPredictRequest),
            {"inputs": _TEXTS},
            _either(vectors, ranks, *classes),
        ),
    }
