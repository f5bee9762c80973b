"""Serves the document, and Swagger UI from this host, so that it works offline."""

import functools
from importlib.resources import files
from pathlib import Path

import orjson
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import FileResponse, HTMLResponse

from enginesmith.api.openapi.document import build_document
from enginesmith.api.openapi.parts import ANY_FILE
from enginesmith.core.errors import NotFound

router = APIRouter(tags=["Pages"])

_OURS = Path(__file__).with_name("static")
_SWAGGER_UI = Path(str(files("fastapi_offline") / "static"))
_FILES = {
    "docs.js": _OURS,
    "docs.css": _OURS,
    "swagger-ui-bundle.js": _SWAGGER_UI,
    "swagger-ui.css": _SWAGGER_UI,
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data: blob:; "
    "style-src 'self' 'unsafe-inline'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


@router.get("/openapi.json", response_model=dict[str, object])
def read_document(request: Request) -> Response:
    document = _encoded(request.app, request.scope["root_path"])
    return Response(document, media_type="application/json")


@router.get("/docs", response_class=HTMLResponse)
async def show_page() -> FileResponse:
    return FileResponse(_OURS / "index.html", headers=_HEADERS)


@router.get("/docs/{path}", response_class=Response, responses=ANY_FILE)
async def send_file(path: str) -> FileResponse:
    if path not in _FILES:
        raise NotFound(f"The page has no file '{path[:80]}'. Open /docs.")
    return FileResponse(_FILES[path] / path, headers=_HEADERS)


@functools.cache
def _encoded(app: FastAPI, root_path: str) -> bytes:
    servers = {"servers": [{"url": root_path}]} if root_path else {}
    return orjson.dumps(build_document(app) | servers)
