"""Triton's clients often begin by clearing their shared memory. There is never any to clear."""

from typing import Annotated

from fastapi import APIRouter, Path

router = APIRouter()
Region = Annotated[str, Path(description="Any name.")]


async def shared_memory_status() -> list[dict[str, str]]:
    """Always empty, as no region can be registered."""
    return []


async def unregister_shared_memory() -> dict[str, str]:
    """Does nothing, as no region can be registered."""
    return {}


async def region_status(region: Region) -> list[dict[str, str]]:
    """Always empty, as no region can be registered."""
    return []


async def unregister_region(region: Region) -> dict[str, str]:
    """Does nothing, as no region can be registered."""
    return {}


for kind in ("system", "cuda"):
    router.get(f"/{kind}sharedmemory/status")(shared_memory_status)
    router.post(f"/{kind}sharedmemory/unregister")(unregister_shared_memory)
    router.get(f"/{kind}sharedmemory/region/{{region}}/status")(region_status)
    router.post(f"/{kind}sharedmemory/region/{{region}}/unregister")(unregister_region)
