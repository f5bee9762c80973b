"""Routes for the files of a version."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath

from fastapi import APIRouter, Request
from fastapi.responses import FileResponse

from enginesmith.api.codecs.upload_form import ReceivedFile, receive_form
from enginesmith.api.openapi.options import SAMPLE
from enginesmith.api.openapi.parts import DOWNLOAD
from enginesmith.api.services import Provided, Services
from enginesmith.builder.intake.check import check_upload
from enginesmith.catalog.models import find_version
from enginesmith.catalog.records import Blob, Upload
from enginesmith.core.errors import NotFound
from enginesmith.core.options.values import invalid_option
from enginesmith.system.scratch import scratch_folder_off_loop

router = APIRouter(prefix="/models/{name}/versions/{version}", tags=["Models"])


@router.get("/file", response_class=FileResponse, responses=DOWNLOAD)
def download_upload(services: Provided, name: str, version: int) -> FileResponse:
    """Returns the ONNX or Python file as it was uploaded, without its `data` files."""
    upload = _upload_of(services, name, version)
    blob, suffix = upload.model, "py" if upload.is_pipeline else "onnx"
    return FileResponse(
        services.catalog.blobs.store.local_path(blob),
        media_type="application/octet-stream",
        filename=f"{name}-{version}-uploaded.{suffix}",
        headers={"ETag": f'"{blob.sha256}"'},
    )


@router.get("/examples", response_class=FileResponse, responses=DOWNLOAD)
def download_examples(services: Provided, name: str, version: int) -> FileResponse:
    """Returns the examples as they were uploaded."""
    if (blob := _upload_of(services, name, version).examples) is None:
        raise NotFound(f"Version {version} of '{name}' was uploaded with no examples.")
    return FileResponse(
        services.catalog.blobs.store.local_path(blob),
        media_type="application/octet-stream",
        filename=f"{name}-{version}-examples.json",
        headers={"ETag": f'"{blob.sha256}"'},
    )


@router.post("/sample", status_code=204, openapi_extra=SAMPLE)
async def replace_sample(services: Provided, request: Request, name: str, version: int) -> None:
    """Replaces a version's sample. The version's later builds use it. No engine changes."""
    upload = await asyncio.to_thread(_upload_of, services, name, version)
    async with scratch_folder_off_loop(services.settings, "upload") as folder:
        form = await receive_form(request, folder, services.settings.max_upload_bytes)
        await asyncio.to_thread(_store_sample, services, name, version, upload, form.model)


def _upload_of(services: Services, name: str, version: int) -> Upload:
    return find_version(services.catalog.models.get(name), version).upload


def _store_sample(
    services: Services, name: str, version: int, upload: Upload, sample: ReceivedFile
) -> None:
    with storing_sample(services, upload, sample) as blob:
        services.catalog.models.set_sample(name, version, blob)


@contextmanager
def storing_sample(services: Services, upload: Upload, sample: ReceivedFile) -> Iterator[Blob]:
    """Checks a sample against the upload's inputs, stores it, and holds it through the block."""
    if upload.is_pipeline:
        raise invalid_option("sample", "a pipeline has no use for one. Upload it with examples.")
    blobs = services.catalog.blobs
    weights = {
        PurePosixPath(at).name: blobs.store.local_path(blob) for at, blob in upload.data.items()
    }
    check_upload(blobs.store.local_path(upload.model), weights, sample.path)
    with blobs.storing({sample.blob: sample.path}):
        yield sample.blob
