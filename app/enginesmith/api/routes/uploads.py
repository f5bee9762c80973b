"""Routes that make a version: upload and refit."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Header, Request
from fastapi.responses import JSONResponse

from enginesmith.api.codecs.upload_form import UploadForm, receive_form
from enginesmith.api.openapi.options import REFIT, UPLOAD
from enginesmith.api.openapi.queued import QUEUED_OR_SAME
from enginesmith.api.routes.parameters import Wait, refuse_other_parameters
from enginesmith.api.routes.pipeline_uploads import (
    fix_versions,
    pipeline_order,
    pipeline_upload,
    require_right_to_run_code,
)
from enginesmith.api.routes.queueing import order_for, reply_for
from enginesmith.api.services import Provided, Services
from enginesmith.builder.intake.check import check_upload
from enginesmith.catalog.idempotency import FirstUpload, UploadKey
from enginesmith.catalog.models import Added, find_version
from enginesmith.catalog.records import BuildOrder, RefitOrigin, Upload
from enginesmith.core.default_names import default_name, is_vague
from enginesmith.core.errors import Conflict, InvalidInput
from enginesmith.core.fixes import advise, joined
from enginesmith.core.keys import CALLER
from enginesmith.core.labels import read_labels
from enginesmith.core.names import require_name
from enginesmith.core.options.values import invalid_option
from enginesmith.options.parsing import parse_options, refuse_unused_files, require_files
from enginesmith.options.version import VersionOptions, take_stage, take_version_options
from enginesmith.system.scratch import scratch_folder_off_loop

router = APIRouter(tags=["Models"])

IdempotencyKey = Annotated[
    str | None,
    Header(
        description="A repeat returns the first upload's version and build. The same key with "
        "other files, another name or other options gets 422."
    ),
]

# Each check may hold a whole model in its child process.
_CHECKS = asyncio.Semaphore(2)


@router.post("/models", status_code=202, responses=QUEUED_OR_SAME, openapi_extra=UPLOAD)
async def upload_model(
    services: Provided, request: Request, wait: Wait = False, idempotency_key: IdempotencyKey = None
) -> JSONResponse:
    """Stores an ONNX model or a pipeline as a new version, and queues its build."""
    first = await _first_upload(services, idempotency_key, refit_of=None)
    build, changed = await _accept(
        services, request, first, partial(_add_upload, services, idempotency_key, first)
    )
    return await reply_for(services, request, build, wait, changed)


@router.post("/models/{name}/refit", status_code=202, responses=QUEUED_OR_SAME, openapi_extra=REFIT)
async def refit_model(
    services: Provided,
    request: Request,
    name: str,
    wait: Wait = False,
    idempotency_key: IdempotencyKey = None,
) -> JSONResponse:
    """Makes a new version from the live one's engine and new weights, with no compile."""
    if first := await _first_upload(services, idempotency_key, refit_of=name):
        # The live version may have changed since, and with it the sample and labels to keep.
        order = BuildOrder(first.build.options, refit=first.build.refit)
    else:
        order = await asyncio.to_thread(_refit_order, services, name)
    add = partial(_add_refit, services, name, order, idempotency_key)
    build, changed = await _accept(services, request, first, add)
    return await reply_for(services, request, build, wait, changed)


async def _first_upload(
    services: Services, key: str | None, refit_of: str | None
) -> FirstUpload | None:
    if not key:
        return None
    if first := await asyncio.to_thread(services.catalog.models.first_upload, UploadKey(key)):
        first.require_route(refit_of)
    return first


async def _accept(
    services: Services,
    request: Request,
    first: FirstUpload | None,
    add: Callable[[UploadForm], Added],
) -> Added:
    refuse_other_parameters(request, ["wait"])
    if not first:
        await asyncio.to_thread(services.catalog.builds.require_room)
    elif not _has_body(request):  # The command line waits for its upload in this way.
        return Added(first.build)
    async with scratch_folder_off_loop(services.settings, "upload") as folder:
        form = await receive_form(request, folder, services.settings.max_upload_bytes)
        if form.is_pipeline:  # Another host may just have changed which versions are live.
            await services.supervisor.refresh()
        async with _CHECKS:
            return await asyncio.to_thread(add, form)


def _has_body(request: Request) -> bool:
    headers = request.headers
    return int(headers.get("content-length") or 0) > 0 or "transfer-encoding" in headers


def _add_upload(
    services: Services, key: str | None, first: FirstUpload | None, form: UploadForm
) -> Added:
    given, stem = form.fields.pop("name", None), Path(form.model.name).stem
    name = require_name(given) if given else default_name(stem)
    CALLER.get().require_own(name)
    staged, asked = take_stage(form.fields), take_version_options(form.fields)
    if form.is_pipeline:
        require_right_to_run_code(services)
        order = pipeline_order(parse_options(form.fields), form.files, staged)
        earlier = (first and first.upload.uses) or {}
        upload = pipeline_upload(form, fix_versions(services, asked.uses, earlier))
    else:
        options = parse_options(form.fields, services.settings.default_backend)
        require_files(options, form.files)
        refuse_unused_files(options, form.files)
        order = order_for(services, options, staged)
        upload = _checked_upload(services, form, asked)
    return _store(services, name, form, upload, order, key, asked, not given and is_vague(stem))


def _add_refit(
    services: Services, name: str, order: BuildOrder, key: str | None, form: UploadForm
) -> Added:
    order = replace(order, staged=take_stage(form.fields))
    asked = take_version_options(form.fields)
    if form.fields:
        option = next(iter(form.fields))[:80]
        message = f"A refit keeps the options of its build, so it takes no '{option}'."
        raise InvalidInput(message, "invalid_option")
    upload = _checked_upload(services, form, asked, order.refit.upload if order.refit else None)
    return _store(services, name, form, upload, order, key, asked)


def _checked_upload(
    services: Services, form: UploadForm, asked: VersionOptions, origin: Upload | None = None
) -> Upload:
    """Checks an ONNX model's files. For a refit, `origin` is the upload that it starts from."""
    if asked.uses:
        raise invalid_option("uses", "it only serves a pipeline, whose file's name ends in .py.")
    paths = {part: file.path for part, file in form.files.items()}
    if "labels" in paths:
        read_labels(paths["labels"])
    locations = check_upload(
        form.model.path,
        {file_name: file.path for file_name, file in form.data.items()},
        paths.get("sample"),
        services.catalog.blobs.store.local_path(origin.model) if origin else None,
        paths.get("tokenizer"),
        paths.get("examples"),
    )
    files = (origin.files if origin else {}) | {part: f.blob for part, f in form.files.items()}
    weights = {location: form.data[file_name].blob for location, file_name in locations.items()}
    return Upload(form.model.blob, weights, **files, uses=None)


def _store(
    services: Services,
    name: str,
    form: UploadForm,
    upload: Upload,
    order: BuildOrder,
    key_text: str | None,
    asked: VersionOptions,
    has_vague_name: bool = False,
) -> Added:
    backend = parse_options(form.fields).backend
    key = UploadKey(key_text, backend) if key_text else None
    if key and (first := services.catalog.models.first_upload(key)):  # Before anything is stored.
        first.require_same(name, upload, order, key, asked)
        return Added(first.build)
    received = (form.model, *form.files.values(), *form.data.values())
    paths = {file.blob: file.path for file in received if file.blob in upload.blobs()}
    with services.catalog.blobs.storing(paths):
        return services.catalog.models.add_version(
            name, upload, order, key, asked, backend, has_vague_name
        )


def _refit_order(services: Services, name: str) -> BuildOrder:
    """Orders a refit from the build that serves here or, on a host that runs none, the newest."""
    model, routes = services.catalog.models.get(name), services.routes.models.get(name)
    live = routes.versions[routes.live_version].build if routes and routes.live_version else None
    engines = [build for build in model.builds if build.artifacts and live in (None, build.id)]
    engines.sort(key=lambda build: build.staged or find_version(model, build.version).staged)
    if not engines:
        fix = advise("Upload it with {}.", refit=True)
        raise Conflict(joined(f"'{name}' has no succeeded build to refit.", fix), "not_built")
    build = engines[0]
    assert build.artifacts is not None
    assert build.signature is not None
    has_gpu = build.target is not None and build.target.device is not None
    if build.backend == "tensorrt" and not has_gpu:
        raise Conflict(
            joined(
                f"Version {build.version} of '{name}' was built with no GPU, which a refit needs.",
                advise("Build it with {} on a GPU host.", refit=True),
                "Or upload the weights as a version.",
            ),
            "not_refittable",
        )
    if not build.options.refit:
        raise Conflict(
            joined(
                f"Version {build.version} of '{name}' was not built for refits.",
                advise("Build it again with {}.", refit=True),
                "Or upload the new weights as a version.",
            ),
            "not_refittable",
        )
    upload = find_version(model, build.version).upload
    origin = RefitOrigin(build.id, upload, build.artifacts, build.signature)
    order = order_for(services, build.settled_options)
    wanted = build.target if build.backend == "tensorrt" else order.wanted
    return replace(order, wanted=wanted, refit=origin)
