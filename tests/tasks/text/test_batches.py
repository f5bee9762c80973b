"""Rows of tokens become batches that the engine takes, and come back in their order."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from enginesmith.answering.validation import Validator
from enginesmith.core.profiles import Profile, Range
from enginesmith.core.signature import PROOF_REVISION, Padding, Signature
from enginesmith.core.tensors import TensorSpec
from enginesmith.tasks.text.serve.batches import TokenBatcher
from enginesmith.tasks.text.spec import TextModel
from enginesmith.tasks.text.tokenizer import Tokens

NAMES = ("ids", "mask")
BUDGET = 128
TEXT = TextModel("embed", 64, {"ids": "ids", "mask": "mask"}, "y", 1, "", 0)


def signature(spans, batchable, padded):
    specs = [TensorSpec(n, "INT64", (-1, -1), batch_axis=0 if batchable else None) for n in NAMES]
    profiles = [
        Profile(f"p{n}", dict.fromkeys(NAMES, Range(low, high, high)))
        for n, (low, high) in enumerate(spans)
    ]
    padding = Padding({"ids": 1, "mask": 0}, dict.fromkeys(NAMES, 1), {}) if padded else None
    return Signature(specs, [], profiles, batchable, padding, proof_revision=PROOF_REVISION)


@pytest.mark.parametrize(("batchable", "padded"), [(True, True), (True, False), (False, False)])
@pytest.mark.parametrize(
    "spans",
    [[((1, 1), (8, 64))], [((4, 64), (4, 64))], [((1, 8), (32, 20)), ((2, 40), (3, 64))]],
)
@given(st.lists(st.integers(1, 64), min_size=1, max_size=40))
def test_every_row_is_in_a_batch_that_a_profile_takes(spans, batchable, padded, lengths):
    engine = signature(spans, batchable, padded)
    rows = [Tokens([index + 2] * length) for index, length in enumerate(lengths)]
    batches, places = TokenBatcher(engine, TEXT, 1).batches(rows, None, BUDGET)
    sent = []
    for batch in batches:
        ids, mask = batch["ids"], batch["mask"]
        assert Validator(engine).part(batch, None).pieces == ()
        assert ids.size <= BUDGET or len(ids) in (low[0] for low, _ in spans)
        assert batchable or len(set(ids[:, 0])) == 1
        assert (ids[mask == 0] == 1).all()
        sent += [row[kept == 1].tolist() for row, kept in zip(ids, mask, strict=True)]
    assert [sent[place] for place in places] == [row.ids for row in rows]


def test_short_texts_are_not_padded_to_a_long_one():
    rows = [Tokens([2] * length) for length in (5, 60, 9, 12)]
    batcher = TokenBatcher(signature([((1, 1), (8, 64))], True, True), TEXT, 1)
    assert [batch["ids"].shape for batch in batcher.batches(rows, None, 999)[0]] == [
        (3, 12),
        (1, 60),
    ]
