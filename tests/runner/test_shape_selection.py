"""Properties of profile choice, batch forming, the ladder and suggestions."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from enginesmith.answering.validation import Validator
from enginesmith.api.routes.suggestions import suggest_profiles
from enginesmith.backends import ladder
from enginesmith.backends.interface import RunShape
from enginesmith.backends.shape_selection import Readiness, ShapeSelector
from enginesmith.backends.stacking import stack
from enginesmith.core.errors import InvalidInput
from enginesmith.core.profiles import Profile, Range
from enginesmith.core.signature import PROOF_REVISION, Padding, Signature
from enginesmith.core.tensors import TensorSpec
from enginesmith.core.traffic import MAX_SHAPES, Seen, merge
from enginesmith.ipc.runner_messages import Request
from enginesmith.options.parsing import parse_options
from enginesmith.runner.batching import Batcher, Job
from enginesmith.runner.stacking import Outlet, Splitter

PADDING = Padding({"x": -1}, {"x": 1}, {"y": (1,)})
MIB = 2**20


def signature_of(profiles, padding=None, batchable=True):
    inputs, outputs = ([TensorSpec(name, "FP32", (-1, -1))] for name in "xy")
    return Signature(inputs, outputs, profiles, batchable, padding, proof_revision=PROOF_REVISION)


def profile(name, rows, lengths, added=False):
    return Profile(name, {"x": Range(*zip(rows, lengths, strict=True))}, added)


def spans(limit):
    return st.lists(st.integers(1, limit), min_size=3, max_size=3).map(sorted)


@st.composite
def signatures(draw):
    profiles = [
        profile(f"p{n}", draw(spans(12)), draw(spans(40))) for n in range(draw(st.integers(1, 3)))
    ]
    batchable = draw(st.booleans())
    return signature_of(profiles, PADDING if batchable and draw(st.booleans()) else None, batchable)


requests = st.tuples(
    st.integers(1, 14), st.integers(1, 40), st.sampled_from([None, "p0"]), st.integers(1, 2)
)


@given(signatures(), st.lists(requests, max_size=40), st.booleans(), st.integers(0, 60))
def test_every_admitted_request_gets_its_own_answer_from_a_profile_that_holds_it(
    signature, asked, on_gpu, warm_count
):
    selector = ShapeSelector(signature, rounds=on_gpu)
    for run_shape in ladder.wanted_shapes(signature)[: warm_count if on_gpu else 0]:
        selector.record_warm(run_shape, 1.0 / (1 + run_shape.profile))
    batcher, waiting = Batcher(selector, signature.batchable), {}
    for number, (rows, length, name, priority) in enumerate(asked):
        x = np.arange(rows * length, dtype=np.float32).reshape(rows, length) + 1000 * number
        try:
            pieces = Validator(signature).part({"x": x}, name).pieces or [(0, rows)]
        except InvalidInput:
            assert not any(
                p.holds({"x": x.shape}) for p in signature.profiles if name in (None, p.name)
            )
            continue
        assert {row for start, end in pieces for row in range(start, end)} == set(range(rows))
        for part in (x[start:end] for start, end in pieces):
            request = Request(len(waiting), (part.shape,), (), ("y",), name, priority, number, 1e9)
            batcher.add(
                Job(request, {"x": part}, selector.key(name, request.shapes, ()), len(part), None)
            )
            waiting[request.id] = part

    while batch := batcher.take(0, Readiness.WARM) or batcher.take(0, Readiness.NEW):
        run_shape = batch.choice.run_shape
        used = signature.profiles[run_shape.profile]
        assert used.holds({"x": run_shape.shapes[0]})
        assert all(job.request.profile in (None, used.name) for job in batch.jobs)
        assert signature.batchable or [job.request.shapes for job in batch.jobs] == [
            run_shape.shapes
        ]
        stacked = stack(signature, [job.inputs for job in batch.jobs], run_shape.shapes)["x"]
        for reply in Splitter(signature, Outlet(stacked, 2**30)).split(batch, {"y": stacked}):
            answer = np.ndarray(reply.shapes[0], np.float32, reply.data[0])
            assert np.array_equal(answer, waiting.pop(reply.id))
    assert not waiting


def test_the_tightest_profile_wins_unless_another_is_clearly_faster():
    signature = signature_of(
        [profile("wide", (1, 8, 32), (4, 4, 4)), profile("small", (1, 4, 4), (4, 4, 4))]
    )
    selector = ShapeSelector(signature, rounds=True)
    key, wide, small = (
        selector.key(None, ((3, 4),), ()),
        RunShape(0, ((4, 4),)),
        RunShape(1, ((4, 4),)),
    )
    selector.record_warm(small, 1.0)
    selector.record_warm(wide, 0.9)
    assert selector.choose(key, 3) == (small, Readiness.WARM)
    selector.record_warm(wide, 0.5)
    assert selector.choose(key, 3) == (wide, Readiness.WARM)


def test_the_ladder_has_a_shape_for_every_batch_and_leaves_single_rows_to_their_own_profile():
    wide, single = profile("d", (1, 8, 32), (4, 4, 4)), profile("d", (1, 1, 1), (4, 4, 4), True)
    run_shapes = ladder.wanted_shapes(signature_of([wide, single]))
    assert sorted((run_shape.shapes[0][0], run_shape.profile) for run_shape in run_shapes) == [
        (1, 1),
        *((size, 0) for size in (2, 4, 8, 12, 16, 24, 32)),
    ]


@given(signatures(), st.integers(0, 8000), st.booleans())
def test_the_ladder_takes_all_that_fits_under_its_cap(signature, cap_mb, shares):
    def lane_bytes(run_shape):
        return MIB * run_shape.shapes[0][0] * run_shape.shapes[0][1]

    chosen = ladder.fit_ladder(ladder.wanted_shapes(signature), lane_bytes, cap_mb * MIB, shares)
    assert (
        ladder.ladder_bytes(max(map(lane_bytes, chosen), default=0), chosen, shares) <= cap_mb * MIB
    )
    assert all(
        signature.profiles[run_shape.profile].holds({"x": run_shape.shapes[0]})
        for run_shape in chosen
    )
    for left_out in set(ladder.wanted_shapes(signature)) - set(chosen):
        room = max(map(lane_bytes, [*chosen, left_out]))
        needed = max(
            ladder.ladder_bytes(room, [*chosen, left_out], shares), 2 * ladder.LANES * room
        )
        assert needed > cap_mb * MIB


@given(
    signatures(), st.lists(st.tuples(st.integers(1, 14), st.integers(1, 60), st.integers(1, 50)))
)
def test_suggestions_are_valid_new_profiles(signature, counts):
    histogram = []
    for rows, length, count in counts:
        taken = any(p.holds({"x": (rows, length)}) for p in signature.profiles)
        histogram.append(
            Seen(
                (("x", (rows, length)),),
                count,
                0 if taken else count,
                {rows: count} if taken else {},
            )
        )
    suggested = {p.name: p.inputs for p in suggest_profiles(signature, merge(histogram))}
    assert parse_options({"profiles": suggested}).profiles == suggested
    assert not suggested.keys() & {p.name for p in signature.profiles}
    assert not any(p.inputs in suggested.values() for p in signature.profiles)


def test_the_histogram_keeps_the_commonest_shapes():
    merged = merge(
        [Seen((("x", (n,)),), n) for n in range(2 * MAX_SHAPES)], [Seen((("x", (0,)),), 10**6)]
    )
    assert len(merged) == MAX_SHAPES
    assert [seen.shapes[0][1] for seen in merged[:2]] == [(0,), (2 * MAX_SHAPES - 1,)]
