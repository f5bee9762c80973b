"""Fills in the inputs that a request or a sample leaves out."""

from collections.abc import Iterator, Sequence

import numpy as np

from enginesmith.core.tensors import FREE, Arrays, TensorSpec


def with_lone_array_named(sample: Arrays, required: Sequence[str]) -> Arrays:
    """Gives the array of `numpy.savez(path, array)` to the model's only required input."""
    if len(required) == 1 and list(sample) == ["arr_0"]:
        return {required[0]: sample["arr_0"]}
    return sample


def with_defaults(specs: Sequence[TensorSpec], given: Arrays, defaults: Arrays) -> Arrays:
    """A default is repeated along a free axis of size 1, so that each row has it."""
    sizes = {
        dimension: given[spec.name].shape[axis]
        for spec in specs
        if spec.name in given and given[spec.name].ndim == len(spec.shape)
        for axis, dimension in _dimensions(spec)
    }
    filled = dict(given)
    for spec in specs:
        if spec.optional and spec.name not in given:
            shape = list(defaults[spec.name].shape)
            for axis, dimension in _dimensions(spec):
                if shape[axis] == 1:
                    shape[axis] = sizes.get(dimension, 1)
            filled[spec.name] = np.broadcast_to(defaults[spec.name], shape)
    return filled


def _dimensions(spec: TensorSpec) -> Iterator[tuple[int, str]]:
    for axis, name in enumerate(spec.dim_names):
        if name and spec.shape[axis] == FREE:
            yield axis, name
