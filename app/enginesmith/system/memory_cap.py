"""A limit on the memory of this process."""

import resource


def cap_memory(size: int) -> None:
    """Allocations past `size` bytes fail. Mapped files and reserved addresses do not count."""
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    soft = size if hard == resource.RLIM_INFINITY else min(size, hard)
    resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
