"""Tells from the inputs alone what the option dynamic_batch would do."""

from collections.abc import Sequence
from dataclasses import replace

from enginesmith.core.tensors import FREE, TensorSpec

# The name that a freed axis gets.
BATCH = "batch"


def with_free_batch(specs: Sequence[TensorSpec]) -> list[TensorSpec] | None:
    """Returns the inputs as dynamic_batch leaves them, or None if it has no axis to free."""
    first = max((spec.shape for spec in specs), key=len, default=())[:1]
    if first in ((), (0,)) or any(spec.shape[:1] == (FREE,) for spec in specs):
        return None
    return [_freed(spec) if spec.shape[:1] == first else spec for spec in specs]


def _freed(spec: TensorSpec) -> TensorSpec:
    names = spec.dim_names or (None,) * len(spec.shape)
    return replace(spec, shape=(FREE, *spec.shape[1:]), dim_names=(BATCH, *names[1:]))
