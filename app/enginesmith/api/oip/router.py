"""The protocol's routes, apart from health and inference."""

import re

from fastapi import APIRouter
from pydantic import BaseModel

from enginesmith import __version__
from enginesmith.api.oip import metadata, repository, shared_memory, statistics
from enginesmith.api.oip.versions import with_and_without_version
from enginesmith.core.errors import NotFound

TAG = "Open Inference Protocol"

_EXTENSIONS = [
    "binary_tensor_data",
    "classification",
    "model_configuration",
    "model_repository",
    "parameters",
    "schedule_policy",
    "sequence",
    "sequence(string_id)",
    "statistics",
]
_OTHER_EXTENSIONS = re.compile(
    r"/v2/(?:models/[^/]+/)?(systemsharedmemory|cudasharedmemory|trace|logging)(?:/.*)?"
)

router = APIRouter(prefix="/v2", tags=[TAG])


class ServerMetadata(BaseModel):
    name: str
    version: str
    extensions: list[str]


@router.get("")
async def server_metadata() -> ServerMetadata:
    return ServerMetadata(name="enginesmith", version=__version__, extensions=_EXTENSIONS)


# /models/stats comes first, or it would be taken for a model.
router.include_router(statistics.router)
router.include_router(repository.router)
router.include_router(shared_memory.router)
router.include_router(with_and_without_version(statistics.model_router))
router.include_router(with_and_without_version(metadata.model_router))


def unsupported_extension(path: str) -> NotFound | None:
    """Why there is nothing at a path that Triton has."""
    if match := _OTHER_EXTENSIONS.fullmatch(path):
        advice = " Send tensors in the request, as binary data." if "memory" in match[1] else ""
        message = f"Triton's '{match[1]}' extension is not supported.{advice}"
        return NotFound(f"{message} GET /v2 lists those that are.", "unsupported_extension")
    return None
