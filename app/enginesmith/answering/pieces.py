"""Runs a request that takes several runs.

Only a few are with the runner at once, so that another request does not wait for all.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

import numpy as np

from enginesmith.answering.validation import Part
from enginesmith.core.errors import TooLarge
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import Array, TensorSpec
from enginesmith.system.threads import off_loop_if

# What a run tells of itself, beside its outputs.
Report = TypeVar("Report")
Run = Callable[[Sequence[Array]], Awaitable[tuple[list[Array], Report]]]

# Two keep both of a GPU's lanes busy, and the third is there when one of them ends.
IN_FLIGHT = 3

_JOINED_INLINE_BYTES = 4 * 2**20


async def run_parts(
    run: Run[Report],
    signature: Signature,
    parts: Sequence[Part],
    names: Sequence[str],
    max_bytes: int,
) -> tuple[list[Array], list[Report]]:
    """Returns the outputs `names` for all the parts' rows, and the report of each run."""
    results, reports = await run_in_turn(run, signature.inputs, parts, max_bytes)
    if len(results) == 1:
        return results[0], reports
    size = len(results) * sum(array.nbytes for array in results[0])
    by_name = {spec.name: spec for spec in signature.outputs}
    specs = [by_name[name] for name in names]
    return await off_loop_if(size > _JOINED_INLINE_BYTES, join, specs, parts, results), reports


async def run_in_turn(
    run: Run[Report], inputs: Sequence[TensorSpec], parts: Sequence[Part], max_bytes: int
) -> tuple[list[list[Array]], list[Report]]:
    """Returns the outputs of each run, in order."""
    runs = [arrays for part in parts for arrays in _cut(inputs, part)]
    waiting, outputs, replies, size = enumerate(runs), {}, [], 0

    async def take_turns() -> None:
        nonlocal size
        for index, arrays in waiting:
            outputs[index], reply = await run(arrays)
            replies.append(reply)
            size += sum(array.nbytes for array in outputs[index])
            if size > max_bytes:
                raise reply_too_large(max_bytes)

    tasks = [asyncio.create_task(take_turns()) for _ in runs[:IN_FLIGHT]]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
    return [outputs[index] for index in range(len(runs))], replies


def join(
    specs: Sequence[TensorSpec], parts: Sequence[Part], outputs: list[list[Array]]
) -> list[Array]:
    """Joins the runs' rows. A piece overlaps another where the engine takes no smaller batch."""
    overlaps = []
    for part in parts:
        ends = (end for _, end in part.pieces or ())
        starts = [start for start, _ in part.pieces or ()][1:]
        overlaps += [0, *(end - start for end, start in zip(ends, starts, strict=False))]
    return [
        np.concatenate(
            [
                result[spec.rows(overlap, result.shape[spec.batch_axis or 0])]
                for result, overlap in zip(_evened(spec, results), overlaps, strict=True)
            ],
            spec.batch_axis or 0,
        )
        for spec, results in zip(specs, zip(*outputs, strict=True), strict=True)
    ]


def reply_too_large(limit: int) -> TooLarge:
    return TooLarge(
        f"The outputs would pass the limit of {limit} bytes. Send fewer rows, ask for fewer "
        "outputs, or raise ENGINESMITH_MAX_REPLY_BYTES.",
        "reply_too_large",
    )


def _evened(spec: TensorSpec, results: Sequence[Array]) -> Sequence[Array]:
    """Pads with zeros where runs differ in length, as their scores for each token do."""
    sizes = np.array([result.shape for result in results])
    lacking = sizes.max(0) - sizes
    lacking[:, spec.batch_axis or 0] = 0
    if not lacking.any():
        return results
    pairs = zip(results, lacking, strict=True)
    return [np.pad(result, [(0, size) for size in lack]) for result, lack in pairs]


def _cut(inputs: Sequence[TensorSpec], part: Part) -> list[list[Array]]:
    pairs = list(zip(inputs, part.arrays, strict=True))
    cut = [[array[spec.rows(*piece)] for spec, array in pairs] for piece in part.pieces or ()]
    return cut or [part.arrays]
