"""What the routes of one API process work with."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated

from fastapi import Depends, Request

from enginesmith.api.budget import MemoryBudget
from enginesmith.api.counts import Counts
from enginesmith.api.inference.route_table import RouteTable
from enginesmith.api.inference.sequence_guard import SequenceGuard
from enginesmith.api.inference.shadows import Shadows
from enginesmith.api.inference.supervisor_client import SupervisorClient
from enginesmith.api.request_log import RequestLog
from enginesmith.catalog import Catalog
from enginesmith.core.keys import Key
from enginesmith.core.targets import Host
from enginesmith.ipc.shared_memory import Arena
from enginesmith.system.settings import Settings


@dataclass(frozen=True)
class Services:
    settings: Settings
    host: Host
    catalog: Catalog
    supervisor: SupervisorClient
    routes: RouteTable
    # The named keys, by digest.
    keys: Mapping[str, Key]
    counts: Counts
    request_log: RequestLog
    arena: Arena
    request_budget: MemoryBudget
    reply_budget: MemoryBudget
    sequences: SequenceGuard
    shadows: Shadows = field(default_factory=Shadows)
    # Set by SIGTERM. A request that could wait for long should then answer with what it has.
    stopping: asyncio.Event = field(default_factory=asyncio.Event)


async def _services_of(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


Provided = Annotated[Services, Depends(_services_of)]
