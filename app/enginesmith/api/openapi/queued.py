"""Describes the replies of the routes that queue a build."""

from enginesmith.api.openapi.parts import Responses, header, refusals
from enginesmith.api.routes import schemas
from enginesmith.core.errors import Conflict, Overloaded

_ACCEPTED = {"model": schemas.Accepted, "headers": {"Location": header("The build's route.")}}
QUEUED: Responses = {
    201: _ACCEPTED | {"description": "With `wait`: built and, if it can run here, loaded."},
    202: _ACCEPTED | {"description": "Queued."},
    422: {"model": schemas.BuildError, "description": "Refused, or with `wait`, the build failed."},
    **refusals(Conflict, Overloaded),
}
QUEUED_OR_SAME: Responses = QUEUED | {
    200: _ACCEPTED | {"description": "With `if_changed`: the newest version, which is the same."}
}
