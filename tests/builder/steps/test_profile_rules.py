"""A rule between axes is enforced only if a run without it fails, and a sample is accepted."""

import numpy as np
import pytest

from tests.support.builds import (
    BACKENDS,
    build,
    built,
    complaint,
    finding,
    needs_rtx,
    normal,
    save_graph,
    save_sample,
    warnings,
)


def two_lengths(folder, first, second, step=1, skipped=0):
    """It adds every `step`th value of b, after those skipped, to a."""
    text = f"""(float[n, "{first}"] a, float[n, "{second}"] b) => (y)
        <int64[1] from = {{{skipped}}}, int64[1] to = {{99999999}}, int64[1] axis = {{1}},
        int64[1] step = {{{step}}}> {{ part = Slice(b, from, to, axis, step) y = Add(a, part) }}"""
    return save_graph(folder, text)


@pytest.mark.parametrize(
    ("names", "step", "skipped", "sizes", "words"),
    [
        (("s0", "s0 + 1"), 1, 1, (7, 8), "8: axis 1 of 'a' plus 1"),
        (("s0 - 3", "s0"), 1, 3, (7, 10), "axis 1 of 'b' minus 3"),
        (("T", "3*T + 2"), 3, 2, (7, 23), "23: 3 times axis 1 of 'a' plus 2"),
        (("2*k", "8*k"), 4, 0, (6, 24), "24: 4 times axis 1 of 'a'"),
        (("((s0 - 1)//2) + 1", "s0"), 2, 0, (5, 9), "divided by 2 and rounded down"),
    ],
)
def test_a_size_named_by_a_formula_follows_its_root(tmp_path, names, step, skipped, sizes, words):
    result = built(tmp_path, two_lengths(tmp_path, *names, step, skipped))
    a, b = sizes
    assert complaint(result, a=(2, a), b=(2, b)) is None
    assert complaint(result, a=(2, a + 100), b=(2, b + 100 * step)) is None
    assert words in complaint(result, a=(2, a), b=(2, b + 5))
    assert not warnings(result)


@pytest.mark.parametrize("stated", [{"dims": "T=4:8:16"}, {"opt_shapes": "b:1x32"}])
def test_a_stated_range_settles_the_other_side_of_a_formula(tmp_path, stated):
    result = built(tmp_path, two_lengths(tmp_path, "T", "4*T", 4), **stated)
    assert complaint(result, a=(1, 8), b=(1, 32)) is None
    assert "outside its profile" in complaint(result, a=(1, 17), b=(1, 68))


def test_a_sum_of_two_lengths_is_found_with_no_formula(tmp_path):
    text = """(float[s0, s1] extra, float[s0, s2] a, float[s0, s3] b) => (y) {
        both = Concat<axis = 1>(a, b) y = Add(both, extra) }"""
    result = built(tmp_path, save_graph(tmp_path, text))
    assert complaint(result, a=(2, 5), b=(2, 300), extra=(2, 305)) is None
    assert "to be 12" in complaint(result, a=(2, 5), b=(2, 7), extra=(2, 10))


def test_the_mask_of_a_one_token_step_grows_with_the_cache(tmp_path):
    text = """(float[n, 1] step, float[n, "t + 1"] mask, float[n, t] cache) => (y, present) {
        new = Tanh(step) present = Concat<axis = 1>(cache, new) seen = Mul(present, mask)
        keys = Transpose(present) y = MatMul(seen, keys) }"""
    result = built(tmp_path, save_graph(tmp_path, text))
    for past in (0, 1, 200):
        assert complaint(result, step=(2, 1), mask=(2, past + 1), cache=(2, past)) is None
    assert not warnings(result)


@pytest.mark.parametrize("backend", BACKENDS)
def test_one_row_of_an_attentions_mask_serves_any_number_of_queries(tmp_path, backend):
    text = """(float[n, 2, seq, 4] q, float[n, 2, 6, 4] k, float[n, 2, 6, 4] v,
        float[n, 1, 1, 6] bias) => (float[n, 2, seq, 4] y) { y = Attention(q, k, v, bias) }"""
    result = built(tmp_path, save_graph(tmp_path, text, 23), backend)
    keys = (2, 2, 6, 4)
    assert complaint(result, q=(2, 2, 70, 4), k=keys, v=keys, bias=(2, 1, 1, 6)) is None
    assert not warnings(result)


def test_lengths_are_not_padded_if_a_ratio_takes_a_share_of_them(tmp_path):
    text = """(float[n, t] x, float[1] ratio) => (y) <int64[1] from = {0}, int64[1] axis = {1},
        float more = {4}> { size = Shape<start = 1>(x) count = Cast<to = 1>(size)
        share = Mul(ratio, more) kept = Mul(count, share) to = Cast<to = 7>(kept)
        y = Slice(x, from, to, axis) }"""
    result = built(tmp_path, save_graph(tmp_path, text))
    assert (result.signature.batchable, result.signature.padding) == (True, None)
    assert "'ratio'" in finding(result, "not_padded").message


def test_a_formula_that_is_untrue_or_needless_is_not_enforced(tmp_path):
    untrue = built(tmp_path, two_lengths(tmp_path, "T", "2*T"))
    assert complaint(untrue, a=(1, 9), b=(1, 9)) is None
    text = '(float[n, T] a, float[n, "2*T"] b) => (y) { y = Concat<axis = 1>(a, b) }'
    assert complaint(built(tmp_path, save_graph(tmp_path, text)), a=(1, 9), b=(1, 5)) is None


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_batch_may_be_derived(tmp_path, backend):
    text = """(float[batch, 4] a, float["2*batch", 4] b) => (float[m, 4] y) {
        twice = Concat<axis = 0>(a, a) y = Add(twice, b) }"""
    result = built(tmp_path, save_graph(tmp_path, text), backend)
    assert complaint(result, a=(3, 4), b=(6, 4)) is None
    assert not result.signature.batchable


def encoder_decoder(folder, has_mask):
    """The past and the new tokens share 48 positions, and the encoder's length is its own."""
    mask = "float[n, encoded] encoder_mask," if has_mask else ""
    masked = "w = Unsqueeze(encoder_mask, last) m = Mul(memory, w)"
    text = f"""(int64[n, new] ids, {mask} float[n, past, 4] cache, float[n, encoded, 4] memory)
        => (float[n, t, 4] y, float[n, t, 4] present)
        <int64 zero = {{0}}, int64 one = {{1}}, int64[1] last = {{2}},
        int64[1] along = {{1}}> {{
        words = Gather(table, ids) present = Concat<axis = 1>(cache, words)
        shape = Shape(present) total = Gather(shape, one) places = Range(zero, total, one)
        extra = Gather(positions, places) placed = Add(present, extra)
        {masked if has_mask else "m = Identity(memory)"}
        heard = ReduceSum(m, along) y = Add(placed, heard)
    }}"""
    return save_graph(folder, text, table=normal(50, 4), positions=normal(48, 4))


def step(result, past, new, encoded):
    shapes = {"cache": (2, past, 4), "memory": (2, encoded, 4), "encoder_mask": (2, encoded)}
    return complaint(result, ids=(2, new), **shapes)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("has_mask", [True, False])
def test_an_encoders_length_is_apart_from_the_decoders_cache(tmp_path, backend, has_mask):
    result = built(tmp_path, encoder_decoder(tmp_path, has_mask), backend)
    assert [step(result, past, 1, 1500) for past in range(48)] == [None] * 48
    assert step(result, 0, 48, 7) is None
    assert "outside every profile" in step(result, 48, 1, 7)


def test_a_sample_with_a_long_past_and_a_long_prompt_is_accepted(tmp_path):
    arrays = {"ids": np.ones((1, 6), int), "cache": normal(1, 40, 4), "memory": normal(1, 9, 4)}
    model, sample = encoder_decoder(tmp_path, False), save_sample(tmp_path, **arrays)
    result = built(tmp_path, model, sample=sample)
    assert [step(result, *sizes, 9) for sizes in ((40, 6), (0, 1), (47, 1))] == [None] * 3


def test_a_sample_that_would_be_refused_fails_the_build(tmp_path):
    text = "(float[n, l] a, float[n, l] b) => (y) { y = Add(a, b) }"
    sample = save_sample(tmp_path, a=normal(1, 5), b=normal(1, 7))
    result = build(tmp_path, save_graph(tmp_path, text), sample=sample)
    assert "is 5 in 'a' but 7 in 'b'" in finding(result, "sample_mismatch").message


def test_a_mask_that_is_padded_with_no_error_must_still_cover_the_past(tmp_path):
    text = """(float[n, new, 4] x, float[n, t] mask, float[n, past, 4] cache) => (y, present)
        <int64[1] zero = {0}, int64[1] along = {1}, int64[1] last = {2},
        int64[4] more = {0, 0, 0, 9999}> {
        fresh = Relu(x) present = Concat<axis = 1>(cache, fresh)
        total = Shape<start = 1, end = 2>(present) long = Pad(mask, more)
        cut = Slice(long, zero, total, along) w = Unsqueeze(cut, last) y = Mul(present, w)
    }"""
    result = built(tmp_path, save_graph(tmp_path, text))
    assert complaint(result, x=(1, 2, 4), mask=(1, 5), cache=(1, 3, 4)) is None
    assert "to be 5" in complaint(result, x=(1, 2, 4), mask=(1, 2), cache=(1, 3, 4))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("state", "options"),
    [("1, 1, 3", {}), ("1, ?, 3", {"opt_shapes": "h:1x1x3"}), ("1, 1, 3", {"state": "h=hn"})],
)
def test_a_state_of_one_row_does_not_fail_on_the_services_batch(tmp_path, backend, state, options):
    text = f"""(float[batch, 4] x, float[{state}] h) => (float[a, 3] y, float[1, b, 3] hn)
        <int64[1] zero = {{0}}> {{
        steps = Unsqueeze(x, zero)
        all, hn = GRU<hidden_size = 3>(steps, w, r, "", "", h) y = Squeeze(all)
    }}"""
    model = save_graph(tmp_path, text, w=normal(1, 9, 4), r=normal(1, 9, 3))
    result = built(tmp_path, model, backend, fallback=True, **options)
    assert complaint(result, x=(1, 4), h=(1, 1, 3)) is None
    assert result.signature.profiles[0].inputs["x"].max == (1, 4)


def picture_and_cells(folder, sides, cells, stride=1):
    """It adds one value to each cell of a picture."""
    text = f"""(float[n, 3, {sides}] picture, float[n, 1, "{cells}"] cells) => (float[n,3,k] y)
        <int64[3] flat = {{0, 0, -1}}> {{
        pooled = MaxPool<kernel_shape = {[stride] * 2}, strides = {[stride] * 2}>(picture)
        rows = Reshape(pooled, flat) y = Add(rows, cells) }}"""
    return save_graph(folder, text)


@pytest.mark.parametrize(
    ("sides", "cells", "stride", "size", "backend"),
    [
        ("h, w", "h*w", 1, (24, 40), "onnxruntime"),
        pytest.param("h, w", "h*w", 1, (24, 40), "tensorrt", marks=needs_rtx),
        ("s, s", "s**2", 1, (24, 24), "onnxruntime"),
        ('"8*a", "8*b"', "4*a*b", 4, (24, 40), "onnxruntime"),
        ("h, w", "(h//8)*(w//8)", 8, (24, 40), "onnxruntime"),
    ],
)
def test_a_size_may_be_a_product(tmp_path, sides, cells, stride, size, backend):
    result = built(tmp_path, picture_and_cells(tmp_path, sides, cells, stride), backend)
    picture, count = (2, 3, *size), size[0] * size[1] // stride**2
    assert complaint(result, picture=picture, cells=(2, 1, count)) is None
    words = "axis 2 of 'picture' times axis"
    assert words in complaint(result, picture=picture, cells=(2, 1, count + 1))
    assert not warnings(result)


def test_a_formula_follows_the_sides_of_a_picture_that_is_sent_as_pixels(tmp_path):
    model = picture_and_cells(tmp_path, "h, w", "h*w")
    result = built(tmp_path, model, image='{"size": 32}', dims="h=16:32:64,w=16:32:64")
    assert complaint(result, picture=(1, 24, 40, 3), cells=(1, 1, 960)) is None
    assert "to be 960" in complaint(result, picture=(1, 24, 40, 3), cells=(1, 1, 961))


def test_the_caches_of_many_layers_reach_whispers_length(tmp_path):
    memories = [f"memory{layer}" for layer in range(12)]
    text = f"""(float[n, 1, 1024] x, float[n, past, 1024] cache,
        {", ".join(f"float[n, encoded, 1024] {name}" for name in memories)}) => (y, present)
        <int64[1] along = {{1}}> {{ fresh = Relu(x) present = Concat<axis = 1>(cache, fresh)
        all = Sum({", ".join(memories)}) y = ReduceMean(all, along) }}"""
    profile = built(tmp_path, save_graph(tmp_path, text), "onnxruntime")
    assert "encoded=1:128:unbounded (run up to 2048)" in finding(profile, "default_profile").message


@pytest.mark.parametrize("has_sample", [False, True])
@pytest.mark.parametrize(
    "counted",
    [
        "is_pad = Equal(ids, one) is_word = Not(is_pad) counted = Cast<to = 7>(is_word)",
        "counted = Identity(mask)",
    ],
)
def test_padding_that_takes_no_position_does_not_hide_the_limit(tmp_path, counted, has_sample):
    text = f"""(int64[n, length] ids, int64[n, length] mask) => (y) <int64 one = {{1}}> {{
        {counted} places = CumSum(counted, one) extra = Gather(positions, places)
        words = Gather(table, ids) y = Add(words, extra) }}"""
    model = save_graph(tmp_path, text, table=normal(12, 4), positions=normal(201, 4))
    ids = np.array([[5, 6, 1, 1], [5, 6, 7, 8]])
    sample = save_sample(tmp_path, ids=ids, mask=(ids != 1).astype(int)) if has_sample else None
    result = built(tmp_path, model, sample=sample)
    assert complaint(result, ids=(1, 200), mask=(1, 200)) is None
    assert "outside its profile" in complaint(result, ids=(1, 201), mask=(1, 201))
    assert not warnings(result)


def test_axes_of_one_name_move_together_whatever_their_inputs_ranks(tmp_path):
    text = """(float[n, 1, points, 2] places, float[n, 1, points] labels) => (y)
        <int64[1] last = {3}> { a = Unsqueeze(labels, last) y = Concat<axis = 3>(places, a) }"""
    result = built(tmp_path, save_graph(tmp_path, text))
    assert complaint(result, places=(2, 1, 3, 2), labels=(2, 1, 3)) is None
    text = """(float[n, 3, s0, s1] picture, float[n, s0, s1] kept) => (y)
        <int64[1] second = {1}> { a = Unsqueeze(kept, second) y = Concat<axis = 1>(picture, a) }"""
    masked = built(tmp_path, save_graph(tmp_path, text))
    assert complaint(masked, picture=(1, 3, 48, 640), kept=(1, 48, 640)) is None
    assert not warnings(result) + warnings(masked)


def merged_decoder(folder):
    """As Optimum's, it takes an encoder's cache that its first step ignores."""
    text = """(float[n, new, 4] x, float[n, past_own, 4] past_own, bool[1] use_cache_branch,
        float[n, encoded, 4] past_encoder) => (float[n, t, 4] present) <int64[1] zero = {0}> {
        present = If(use_cache_branch) <
            then_branch = later () => (float[n, t, 4] longer) {
                heard = Gather<axis = 1>(past_encoder, zero) fresh = Add(x, heard)
                longer = Concat<axis = 1>(past_own, fresh) },
            else_branch = first () => (float[n, new, 4] alone) { alone = Relu(x) }> }"""
    return save_graph(folder, text)


def test_a_merged_decoder_takes_its_first_step_with_empty_caches(tmp_path):
    result = built(tmp_path, merged_decoder(tmp_path))
    for own, encoded in ((0, 0), (4, 1500)):
        caches = {"past_own": (1, own, 4), "past_encoder": (1, encoded, 4)}
        assert complaint(result, x=(1, 4, 4), use_cache_branch=(1,), **caches) is None


@needs_rtx
def test_a_cache_is_never_pinned_to_make_a_decoder_build(tmp_path):
    result = built(tmp_path, merged_decoder(tmp_path), "tensorrt", fallback="true")
    assert "profile_pinned" not in warnings(result)
    caches = {"past_own": (1, 9, 4), "past_encoder": (1, 20, 4)}
    assert complaint(result, x=(1, 1, 4), use_cache_branch=(1,), **caches) is None
