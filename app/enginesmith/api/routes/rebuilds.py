"""The route that builds a version again."""

import asyncio
from contextlib import nullcontext
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse

from enginesmith.api.codecs.forms import is_form
from enginesmith.api.codecs.upload_form import ReceivedFile, receive_form
from enginesmith.api.openapi.options import REBUILD
from enginesmith.api.openapi.queued import QUEUED
from enginesmith.api.routes.parameters import (
    Wait,
    parse_object,
    read_object,
    refuse_other_parameters,
)
from enginesmith.api.routes.pipeline_uploads import pipeline_order, require_right_to_run_code
from enginesmith.api.routes.queueing import order_for, reply_for
from enginesmith.api.routes.version_files import storing_sample
from enginesmith.api.services import Provided, Services
from enginesmith.catalog.models import find_version
from enginesmith.catalog.records import BuildRecord
from enginesmith.core.errors import InvalidInput
from enginesmith.options.parsing import require_files, revise_options
from enginesmith.options.version import take_stage
from enginesmith.system.scratch import scratch_folder_off_loop

router = APIRouter(prefix="/models", tags=["Models"])


@router.post(
    "/{name}/versions/{version}/builds", status_code=202, responses=QUEUED, openapi_extra=REBUILD
)
async def build_again(
    services: Provided, request: Request, name: str, version: int, wait: Wait = False
) -> JSONResponse:
    """Queues a build with the options of the version's newest one, changed as the body says.

    A form also replaces the version's sample, if the build is queued.
    """
    refuse_other_parameters(request, ["wait"])
    if is_form(request.headers.get("content-type", "").encode("latin-1")):
        async with scratch_folder_off_loop(services.settings, "upload") as folder:
            form = await receive_form(request, folder, services.settings.max_upload_bytes, "sample")
            given = parse_object(form.fields.pop("options", "").encode())
            if form.fields or form.data or form.files.keys() != {"sample"}:
                message = "A rebuild's form takes only 'sample', and 'options' as a JSON object."
                raise InvalidInput(message, "invalid_form")
            build = await asyncio.to_thread(_queue, services, name, version, given, form.model)
    else:
        build = await asyncio.to_thread(_queue, services, name, version, await read_object(request))
    return await reply_for(services, request, build, wait)


def _queue(
    services: Services,
    name: str,
    version: int,
    given: dict[str, Any],
    sample: ReceivedFile | None = None,
) -> BuildRecord:
    staged = take_stage(given)
    model = services.catalog.models.get(name)
    upload = find_version(model, version).upload
    # What was only tried out must not reach the live version unasked.
    newest = next(b for b in model.builds if b.version == version and (staged or not b.staged))
    if upload.is_pipeline:
        require_right_to_run_code(services)
        order = pipeline_order(revise_options(newest.options, given, "auto"), (), staged)
    else:
        options = revise_options(newest.options, given, services.settings.default_backend)
        require_files(options, [*upload.files, "sample"] if sample else upload.files)
        order = order_for(services, options, staged)
    with storing_sample(services, upload, sample) if sample else nullcontext() as blob:
        return services.catalog.builds.add(name, version, order, blob)
