"""The typed JSON bodies of management routes."""

import json
from typing import Any, Generic, TypeVar

from fastapi import Request
from msgspec import Struct, structs

from enginesmith.api.codecs.json_body import read_as
from enginesmith.api.openapi.parts import JSON, media, schema_of, takes
from enginesmith.api.routes.parameters import read_object

T = TypeVar("T", bound=Struct)


class JsonBody(Generic[T]):
    """Reads a route's body as one type, and describes it for the route's `openapi_extra`."""

    def __init__(self, kind: type[T], *examples: str) -> None:
        self._kind, self._examples = kind, " or ".join(examples)
        content = {JSON: media(schema_of(kind), json.loads(examples[0]))}
        self.described = takes(content, any(field.required for field in structs.fields(kind)))

    async def read(self, request: Request) -> T:
        return self.convert(await read_object(request))

    def convert(self, body: dict[str, Any]) -> T:
        return read_as(body, self._kind, self._examples)
