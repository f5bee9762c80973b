"""Triton's clients often begin by clearing their shared memory. There is never any to clear."""

from fastapi import APIRouter

router = APIRouter()


async def shared_memory_status() -> list[dict[str, str]]:
    """Always empty, as no region can be registered."""
    return []


async def unregister_shared_memory() -> dict[str, str]:
    """Does nothing, as no region can be registered."""
    return {}


for kind in ("system", "cuda"):
    router.get(f"/{kind}sharedmemory/status")(shared_memory_status)
    router.post(f"/{kind}sharedmemory/unregister")(unregister_shared_memory)
    region = f"/{kind}sharedmemory/region/{{region}}"
    router.get(f"{region}/status", include_in_schema=False)(shared_memory_status)
    router.post(f"{region}/unregister", include_in_schema=False)(unregister_shared_memory)
