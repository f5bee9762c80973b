"""What the routes of one API process work with."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request

from enginesmith.api.inference.supervisor_client import SupervisorClient
from enginesmith.catalog import Catalog
from enginesmith.core.targets import Host
from enginesmith.system.settings import Settings


@dataclass(frozen=True)
class Services:
    settings: Settings
    host: Host
    catalog: Catalog
    link: SupervisorClient


async def _services_of(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


Provided = Annotated[Services, Depends(_services_of)]
