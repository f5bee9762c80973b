"""Shorthand for pieces of the document."""

from typing import Any

Json = dict[str, Any]

JSON = "application/json"
REFERENCE = "#/components/schemas/{name}"
TEXT: Json = {"type": "string"}
FILE: Json = {"type": "string", "format": "binary"}


def ref(name: str) -> Json:
    return {"$ref": REFERENCE.format(name=name)}


def media(schema: Json, example: object = None) -> Json:
    return {"schema": schema} | ({} if example is None else {"example": example})


def header(description: str, schema: Json = TEXT) -> Json:
    return {"description": description, "schema": schema}


def parameter(name: str, place: str, description: str, schema: Json = TEXT) -> Json:
    return {"name": name, "in": place, "required": place == "path", **header(description, schema)}
