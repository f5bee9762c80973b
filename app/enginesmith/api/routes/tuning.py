"""Routes that turn a model's traffic into profiles."""

import asyncio
from collections import Counter
from dataclasses import replace

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field

from enginesmith.answering.validation import Validator
from enginesmith.api.openapi.options import TUNING
from enginesmith.api.openapi.parts import refusals
from enginesmith.api.openapi.queued import QUEUED
from enginesmith.api.routes.engine_schemas import Profiles, describe_profiles
from enginesmith.api.routes.parameters import Wait, read_object, refuse_other_parameters
from enginesmith.api.routes.queueing import order_for, reply_for
from enginesmith.api.routes.suggestions import suggest_profiles
from enginesmith.api.services import Provided, Services
from enginesmith.catalog.models import find_version
from enginesmith.catalog.records import BuildRecord
from enginesmith.core.errors import Conflict, InvalidInput
from enginesmith.core.profiles import Profile
from enginesmith.core.traffic import Seen
from enginesmith.options.version import take_stage

router = APIRouter(prefix="/models", tags=["Models"])


class SeenShapes(BaseModel):
    inputs: dict[str, list[int]]
    requests: int
    refused: int = Field(description="Of those, how many no profile took.")
    fits: bool = Field(description="Whether the live version takes these shapes now.")


class Traffic(BaseModel):
    model: str
    version: int = Field(description="The live one, which the suggestions are for.")
    requests: int
    refused: int
    shapes: list[SeenShapes] = Field(description="Commonest first; of all versions and hosts.")
    batch_sizes: dict[str, int] = Field(description="Requests, by the rows of the run they shared.")
    profiles: Profiles
    suggested_profiles: Profiles = Field(description="Those that tuning would add.")


@router.get("/{name}/traffic", responses=refusals(Conflict))
async def get_traffic(services: Provided, name: str) -> Traffic:
    """Returns the shapes and batch sizes seen, refusals included, and the profiles that they
    suggest."""
    build, histogram, current, suggested = await _survey(services, name)
    assert build.signature is not None
    validator = None if build.signature.pipeline else Validator(build.signature)
    sizes = sum((Counter(seen.batch_sizes) for seen in histogram), Counter[int]())
    return Traffic(
        model=name,
        version=build.version,
        requests=sum(seen.requests for seen in histogram),
        refused=sum(seen.refused for seen in histogram),
        shapes=[
            SeenShapes(
                inputs={tensor: list(shape) for tensor, shape in seen.shapes},
                requests=seen.requests,
                refused=seen.refused,
                fits=validator is not None and _fits(validator, seen),
            )
            for seen in histogram
        ],
        batch_sizes={str(size): sizes[size] for size in sorted(sizes)},
        profiles=describe_profiles(current),
        suggested_profiles=describe_profiles(suggested),
    )


@router.post("/{name}/tune", status_code=202, responses=QUEUED, openapi_extra=TUNING)
async def tune_model(
    services: Provided, request: Request, name: str, wait: Wait = False
) -> JSONResponse:
    """Builds the live version again, with the suggested profiles beside those that it has."""
    refuse_other_parameters(request, ["wait"])
    staged = take_stage(given := await read_object(request))
    if given:
        message = f"Tuning takes no '{next(iter(given))[:80]}'. Its only option is stage."
        raise InvalidInput(message, "invalid_option")
    build, _, current, suggested = await _survey(services, name)
    if not suggested:
        message = (
            f"The traffic of '{name}' suggests no new profile. Tune after it has had real requests."
        )
        raise Conflict(message, "nothing_to_tune")
    model = await asyncio.to_thread(services.catalog.models.get, name)
    if find_version(model, build.version).active_build and not staged:
        raise Conflict(
            f"Version {build.version} is pinned to one build, so a tuned one would not serve. "
            "Set its active_build to null first, or tune with stage true.",
            "build_pinned",
        )
    profiles = {profile.name: profile.inputs for profile in (*current, *suggested)}
    order = order_for(services, replace(build.settled_options, profiles=profiles, dims={}), staged)
    queued = await asyncio.to_thread(services.catalog.builds.add, name, build.version, order)
    return await reply_for(services, request, queued, wait)


def _fits(validator: Validator, seen: Seen) -> bool:
    try:
        validator.check_extents(dict(seen.shapes))
    except (InvalidInput, KeyError):  # Another version may have had other inputs.
        return False
    return True


async def _survey(
    services: Services, name: str
) -> tuple[BuildRecord, list[Seen], list[Profile], list[Profile]]:
    """Returns the live build, the traffic, that build's profiles and the suggested ones."""
    await services.supervisor.refresh(save_traffic=True)
    _, route = services.routes.route(name, None)
    assert route.build is not None
    assert route.signature is not None
    build = await asyncio.to_thread(services.catalog.builds.get, route.build)
    histogram = await asyncio.to_thread(services.catalog.traffic.read, name)
    return (
        build,
        histogram,
        route.signature.stated_profiles(),
        suggest_profiles(route.signature, histogram, build.options.profiles.values()),
    )
