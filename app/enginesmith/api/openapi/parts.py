"""What a route uses to describe the parts that FastAPI cannot see in its signature."""

from typing import Any

import msgspec

from enginesmith.core.errors import ServiceError

Json = dict[str, Any]
Responses = dict[int | str, Json]

JSON = "application/json"
FORM = "multipart/form-data"
TEXT: Json = {"type": "string"}
FILE: Json = {"type": "string", "format": "binary"}


def schema_of(kind: Any) -> Json:
    """Derives a type's schema. The document later moves its `$defs` to its own components."""
    return msgspec.json.schema(kind, ref_template="#/components/schemas/{name}")


def named(name: str, schema: Json) -> Json:
    """Gives a schema that no type stands for a name among the document's components."""
    return {"$ref": f"#/components/schemas/{name}", "$defs": {name: schema}}


def media(schema: Json, example: object = None) -> Json:
    return {"schema": schema} | ({} if example is None else {"example": example})


def takes(content: Json, required: bool = True) -> Json:
    """Describes a request's body, as a route's `openapi_extra`. `content` is by media type."""
    return {"requestBody": {"required": required, "content": content}}


def refusals(*kinds: type[ServiceError]) -> Responses:
    """Names a route's errors, beyond those that follow from its key, parameters and body."""
    return {kind.status: {} for kind in kinds}


def header(description: str, schema: Json = TEXT) -> Json:
    return {"description": description, "schema": schema}


def parameter(name: str, place: str, description: str, schema: Json = TEXT) -> Json:
    return {"name": name, "in": place, "required": place == "path", **header(description, schema)}


_CONTENT = {"application/octet-stream": media(FILE), "application/zip": media(FILE)}
_ETAG = {"ETag": header("Its SHA-256.")}
DOWNLOAD: Responses = {
    200: {"description": "The file.", "headers": _ETAG, "content": _CONTENT},
    206: {"description": "The part that `Range` asks for.", "content": _CONTENT},
}
ANY_FILE: Responses = {200: {"content": {"*/*": media(TEXT)}}}
