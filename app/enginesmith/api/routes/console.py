"""Serves the web console's files. They hold no data, so they need no key."""

import json
from pathlib import Path

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse
from fastapi.staticfiles import StaticFiles

from enginesmith.api.openapi.parts import ANY_FILE
from enginesmith.core.options.declaration import Option
from enginesmith.options.build import BUILD_OPTIONS, FILE_OPTIONS
from enginesmith.options.version import STAGE, VERSION_OPTIONS

router = APIRouter(tags=["Pages"])

_FILES = StaticFiles(directory=Path(__file__).parents[2] / "console")
_POLICY = (
    "default-src 'none'",
    # The hash is that of the one script in index.html.
    "script-src 'self' 'sha256-HG5Pfn4J0fe/r+uEUsewd9IKu6CUQjfOOOJeu91adow='",
    "style-src 'self'",
    "img-src 'self' blob:",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # The browser then refuses to parse any string as markup.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    # Checked on every load, so that an upgrade never mixes old modules with new ones.
    "Cache-Control": "no-cache",
}


@router.head("/", include_in_schema=False)
@router.get("/", response_class=HTMLResponse)
async def show_console(request: Request) -> Response:
    return await send_file(request, "index.html")


@router.head("/console/{path:path}", include_in_schema=False)
@router.get("/console/{path:path}", response_class=Response, responses=ANY_FILE)
async def send_file(request: Request, path: str) -> Response:
    if path == "declared.js":
        return Response(_declared_options(), headers=_HEADERS, media_type="text/javascript")
    response = await _FILES.get_response(path, request.scope)
    response.headers.update(_HEADERS)
    return response


def _declared_options() -> str:
    """Writes the module that the console makes its forms' fields from."""
    groups = {
        "BUILD": [*BUILD_OPTIONS.values(), STAGE],
        "FILES": FILE_OPTIONS.values(),
        "VERSION": VERSION_OPTIONS.values(),
    }
    return "".join(
        f"export const {group} = {json.dumps([_describe(option) for option in options])};\n"
        for group, options in groups.items()
    )


def _describe(option: Option) -> dict[str, object]:
    return {
        "name": option.name,
        "label": option.label,
        "hint": option.description,
        "tasks": option.tasks,
        "shownAs": option.shown_as,
        "usual": option.default,
        "isSwitch": option.is_switch,
        "schema": option.form_schema(),
    }
