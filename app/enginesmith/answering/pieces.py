"""A request that takes several runs. Only a few are with the runner at once, so that another
request waits for those few, and not for all."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

import numpy as np

from enginesmith.answering.validation import Pieces
from enginesmith.api.inference.runner_client import reply_too_large
from enginesmith.core.tensors import Array, TensorSpec
from enginesmith.ipc.runner_messages import Reply

# Two keep both of a GPU's lanes busy, and the third is there when one of them ends.
IN_FLIGHT = 3

Run = Callable[[Sequence[Array]], Awaitable[tuple[list[Array], Reply]]]


class Part(NamedTuple):
    """Rows that share a tensor. With `pieces`, they are more than the engine takes at once."""

    arrays: list[Array]
    pieces: Pieces


async def run_in_turn(
    run: Run, inputs: Sequence[TensorSpec], parts: Sequence[Part], max_bytes: int
) -> tuple[list[list[Array]], list[Reply]]:
    """The outputs of each run, in order."""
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
    """A piece may overlap the one before it, where the engine takes no smaller batch."""
    overlaps = []
    for part in parts:
        ends = (end for _, end in part.pieces or ())
        starts = [start for start, _ in part.pieces or ()][1:]
        overlaps += [0, *(end - start for end, start in zip(ends, starts, strict=False))]
    return [
        np.concatenate(
            [
                result[spec.rows(overlap, result.shape[spec.batch_axis or 0])]
                for result, overlap in zip(results, overlaps, strict=True)
            ],
            spec.batch_axis or 0,
        )
        for spec, results in zip(specs, zip(*outputs, strict=True), strict=True)
    ]


def _cut(inputs: Sequence[TensorSpec], part: Part) -> list[list[Array]]:
    pairs = list(zip(inputs, part.arrays, strict=True))
    cut = [[array[spec.rows(*piece)] for spec, array in pairs] for piece in part.pieces or ()]
    return cut or [part.arrays]
