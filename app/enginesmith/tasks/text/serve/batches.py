"""A request's texts, as rows of tokens, in batches of like lengths that the engine takes."""

import bisect
import functools
import sys
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from enginesmith.backends import ladder
from enginesmith.core.signature import Signature
from enginesmith.core.targets import Device
from enginesmith.core.tensors import FREE, Arrays
from enginesmith.tasks.text.spec import TextModel
from enginesmith.tasks.text.tokenizer import Tokens

# Only a few batches of a request are with the runner at once, so this bounds what another waits.
BATCH_TOKENS: dict[Device, int] = {"gpu": 8192, "cpu": 256}

_CACHED = 4096


class _Fit(NamedTuple):
    """How the engine takes a text of some length."""

    # Texts with the same bucket may share a batch.
    bucket: int
    length: int
    fewest_rows: int
    most_rows: int


class TokenBatcher:
    def __init__(self, signature: Signature, text: TextModel, pad_id: int) -> None:
        self._signature = signature
        self._inputs = text.inputs
        ids = self._inputs["ids"]
        self._fills = {ids: pad_id} | (signature.padding.fills if signature.padding else {})
        self._first_position, self._pad_length = text.first_position, text.pad_length
        if text.pad_length:  # The model reads this padding.
            self._fills[ids] = pad_id
        self._dtypes = {spec.name: spec.dtype for spec in signature.inputs}
        self._buckets = ladder.length_buckets(signature)
        rules = (rule for rule in signature.axis_rules if (rule.input, rule.axis) == (ids, 1))
        self._step = max((rule.multiple_of for rule in rules), default=1)
        self._fit = functools.lru_cache(_CACHED)(self._find_fit)

    def alone(self, row: Tokens, profile: str | None) -> Arrays:
        fit = self._fit(len(row.ids), profile)
        return self._arrays([row] * fit.fewest_rows, fit.length)

    def batches(
        self, rows: list[Tokens], profile: str | None, tokens: int
    ) -> tuple[list[Arrays], list[int]]:
        """Returns batches of about `tokens` each, and each row's place among all of theirs."""
        batches, places, start = [], [0] * len(rows), 0
        for group in self._groups(rows, profile, tokens):
            fit = self._fit(len(rows[group[-1]].ids), profile)
            for place, index in enumerate(group, start):
                places[index] = place
            group += group[-1:] * (fit.fewest_rows - len(group))
            batches.append(self._arrays([rows[index] for index in group], fit.length))
            start += len(group)
        return batches, places

    def _groups(self, rows: list[Tokens], profile: str | None, tokens: int) -> Iterator[list[int]]:
        lengths = [len(row.ids) for row in rows]
        group: list[int] = []
        bucket = 0
        for index in sorted(range(len(rows)), key=lengths.__getitem__):
            fit = self._fit(lengths[index], profile)
            most = min(fit.most_rows, max(tokens // fit.bucket, fit.fewest_rows))
            if group and (fit.bucket != bucket or len(group) >= most):
                yield group
                group = []
            group.append(index)
            bucket = fit.bucket
        yield group

    def _arrays(self, rows: list[Tokens], length: int) -> Arrays:
        arrays = {}
        for role, name in self._inputs.items():
            array = arrays[name] = np.zeros((len(rows), length), self._dtypes[name])
            if fill := self._fills.get(name):
                array.fill(fill)
            for index, (ids, types, unpooled) in enumerate(rows):
                if role == "ids":
                    array[index, : len(ids)] = ids
                elif role == "mask":
                    array[index, : len(ids)] = 1
                elif role == "pooled":
                    array[index, unpooled : len(ids)] = 1
                elif role == "positions":
                    count = self._pad_length or len(ids)
                    array[index, :count] = np.arange(count) + self._first_position
                elif types or fill:
                    array[index, : len(ids)] = types or 0
        return arrays

    def _find_fit(self, tokens: int, name: str | None) -> _Fit:
        signature, fits, tokens = self._signature, [], max(tokens, self._pad_length)
        for profile in signature.stated_profiles():
            bounds = profile.inputs[self._inputs["ids"]]
            length = -(-max(tokens, bounds.min[1]) // self._step) * self._step
            is_hidden = length == tokens or "mask" in self._inputs
            is_taken = bounds.max[1] == FREE or length <= bounds.max[1]
            if name in (None, profile.name) and is_hidden and is_taken:
                bucket = length
                if signature.padding:
                    bucket = self._buckets[bisect.bisect_left(self._buckets, length)]
                # Where rows are not independent, a text's answer would depend on its neighbours.
                most = bounds.max[0] if signature.shares_runs else 1
                most = sys.maxsize if most == FREE else most
                fits.append(_Fit(bucket, length, bounds.min[0], most))
        # With none, the check of the batch says why.
        unfit = _Fit(tokens, tokens, 1, 1)
        return min(fits, key=lambda fit: (fit.length, -fit.most_rows), default=unfit)
