"""What TensorRT says only in a warning."""

import re
from collections.abc import Sequence

from enginesmith.backends.interface import CompileError, ParsedModel, Problem

LACK_OF_MEMORY = re.compile(
    r"(?i)insuff?icient (memory|workspace)|memory is insufficient|Requested amount of GPU memory"
    r"|out of memory|OutOfMemory|cudaErrorMemoryAllocation|bad_alloc|within workspace limit"
)


def require_consistent(parsed: ParsedModel) -> None:
    """Refuses a profile that TensorRT calls inconsistent.

    Such an engine builds, and then fails or is wrong at a corner of its profile.
    """
    if warnings := [text for text in parsed.warnings if "not self-consistent" in text]:
        raise CompileError([Problem(text) for text in warnings])


def memory_warning(warnings: Sequence[str]) -> str | None:
    """Finds the last warning of a lack of memory.

    Kernels that did not fit are skipped, and the error then says only that none was found.
    """
    return next(filter(LACK_OF_MEMORY.search, reversed(warnings)), None)
