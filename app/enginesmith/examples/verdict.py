"""Asks for a reply to each of a version's examples, and says whether all were right."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from enginesmith.answering.body import InferBody
from enginesmith.backends.interface import RunError
from enginesmith.backends.messages import without_noise
from enginesmith.core.errors import ServiceError
from enginesmith.core.findings import Verification
from enginesmith.examples.file import read_examples
from enginesmith.examples.judge import Judge

_MOST_SHOWN = 3


async def judge_examples(
    path: Path,
    judge: Judge,
    reply_to: Callable[[InferBody], Awaitable[dict[str, Any]]],
    so_far: Verification,
) -> Verification:
    """Adds the examples' outcome to what has been verified so far."""
    count, has_values, flaws, examples = 0, False, [], read_examples(path)
    while example := await asyncio.to_thread(next, examples, None):
        count, has_values = count + 1, has_values or judge.has_values(example)
        try:
            reply = await reply_to(example.request)
        except (ServiceError, RunError) as error:
            flaws.append(f"{example.title(count)} is refused: {without_noise(str(error))}")
        else:
            if difference := await asyncio.to_thread(judge.difference, example, reply):
                flaws.append(f"{example.title(count)}: {difference}.")
    result = replace(so_far, tolerance=judge.tolerance, examples=count)
    if flaws:
        opening = f"{len(flaws)} of {count} examples did not get the right reply."
        return replace(result, passed=False, reason=" ".join([opening, *flaws[:_MOST_SHOWN]]))
    if not has_values or any(rule.kind == "random" for rule in judge.rules.values()):
        return result
    return replace(result, passed=True, reason=None, end_to_end=True)
