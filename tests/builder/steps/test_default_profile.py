"""With no options, the profile takes what the model takes, and refuses the rest in plain words."""

from contextlib import suppress

import numpy as np
import pytest

from enginesmith.answering.validation import Validator
from enginesmith.core.errors import InvalidInput
from enginesmith.core.profiles import Range
from enginesmith.core.tensors import FREE, TensorSpec
from enginesmith.doctor.profiles import prober
from enginesmith.doctor.profiles.space import Clues, Space
from enginesmith.doctor.proofs import reference
from tests.support.builds import (
    BACKENDS,
    CASES,
    Recorder,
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
from tests.support.reference import Reference

each_backend = pytest.mark.parametrize("backend", BACKENDS)


def pictures(folder, body, **weights):
    return save_graph(folder, f"(float[n, 3, h, w] x) => (float[n, c, a, b] y) {body}", **weights)


def pyramid(folder, step):
    """It adds a coarse map to the fine one, so it rounds sizes up to a multiple, and then fails."""
    body = f"""<float[4] up = {{1, 1, {step}, {step}}}> {{
        coarse = MaxPool<kernel_shape = [1, 1], strides = [{step}, {step}]>(x)
        fine = Resize(coarse, "", up)
        y = Add(x, fine)
    }}"""
    return pictures(folder, body)


@each_backend
@pytest.mark.parametrize("step", [14, 32])
def test_sides_that_must_be_multiples(tmp_path, backend, step):
    result = built(tmp_path, pyramid(tmp_path, step), backend)
    assert complaint(result, x=(2, 3, step, 1280 // step * step)) is None
    refused = complaint(result, x=(1, 3, 7 * step, 3 * step + 1))
    assert f"axis 3 to be a multiple of {step}. Resize or pad it to {3 * step} or" in refused
    assert not warnings(result)


@each_backend
def test_the_smallest_side_is_one_that_every_window_fits(tmp_path, backend):
    body = "{ f = Conv(x, k) y = AveragePool<kernel_shape = [4, 2], strides = [4, 2]>(f) }"
    result = built(tmp_path, pictures(tmp_path, body, k=normal(2, 3, 3, 5)), backend)
    assert result.signature.profiles[0].inputs["x"].min == (1, 3, 6, 6)
    assert "outside its profile" in complaint(result, x=(1, 3, 5, 64))


@each_backend
def test_the_smallest_picture_leaves_an_instance_norm_several_values(tmp_path, backend):
    body = "{ f = Conv<strides = [2, 2]>(x, k) y = InstanceNormalization(f, b, b) }"
    model = pictures(tmp_path, body, k=normal(2, 3, 1, 1), b=normal(2))
    assert built(tmp_path, model, backend).signature.profiles[0].inputs["x"].min == (1, 3, 4, 4)


def test_the_smallest_size_gives_finite_values(tmp_path):
    text = """(float[n, l] x) => (float[n, 1] y) <int64[1] a = {1}, int64[1] from = {5},
        int64[1] to = {9999999}> {
        rest = Slice(x, from, to, a) size = Shape<start = 1>(rest) count = Cast<to = 1>(size)
        total = ReduceSum(rest, a) y = Div(total, count)
    }"""
    (profile,) = built(tmp_path, save_graph(tmp_path, text)).signature.profiles
    assert profile.inputs["x"].min == (1, 6)


@each_backend
def test_a_line_of_text_has_one_height_and_any_width(tmp_path, backend):
    text = """(float[n, 3, h, w] x) => (float[n, 2, t] y) <int64[1] height = {2}> {
        f = Conv<strides = [1, 4]>(x, k) y = Squeeze(f, height)
    }"""
    result = built(tmp_path, save_graph(tmp_path, text, k=normal(2, 3, 48, 4)), backend)
    assert [complaint(result, x=(6, 3, 48, width)) for width in (32, 333, 1280)] == [None] * 3
    assert "outside its profile" in complaint(result, x=(6, 3, 49, 320))


@each_backend
@pytest.mark.parametrize("name", ["state_unnamed_batch", "vad_cell_state"])
def test_a_state_has_the_batch_on_its_second_axis(tmp_path, backend, name):
    signature = built(tmp_path, CASES / f"{name}.onnx", backend).signature
    assert signature.batchable
    assert [spec.batch_axis for spec in signature.inputs[:2]] == [0, 1]
    assert [spec.batch_axis for spec in signature.outputs] == [0, 1]


@pytest.mark.parametrize("shape", ["a, b", "T, N", "seq, batch", "?, ?"])
def test_time_may_come_before_the_batch(tmp_path, shape):
    text = f"(float[{shape}, 4] x) => (float[p, 1, q, 8] y) {{ y = RNN<hidden_size = 8>(x, w, r) }}"
    model = save_graph(tmp_path, text, w=normal(1, 8, 4) / 4, r=normal(1, 8, 8) / 4)
    signature = built(tmp_path, model).signature
    assert signature.batchable
    assert (signature.inputs[0].batch_axis, signature.outputs[0].batch_axis) == (1, 2)
    assert signature.profiles[0].holds({"x": (900, 32, 4)})


def test_there_may_be_as_many_positions_as_words(tmp_path):
    text = """(int64[n, l] ids) => (float[n, l, 4] y) <int64[1] zero = {0}> {
        words = Gather(table, ids) size = Shape<start = 1>(ids)
        extra = Slice(positions, zero, size, zero) y = Add(words, extra)
    }"""
    model = save_graph(tmp_path, text, table=normal(1024, 4), positions=normal(1024, 4))
    assert built(tmp_path, model).signature.profiles[0].inputs["ids"].max == (32, 1024)


def test_one_sampled_value_is_repeated_to_any_length_and_slow_runs_are_logged(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(prober, "SLOW_SECONDS", 0)
    model, log = save_graph(tmp_path, "(float[1, l] x) => (y) { y = Relu(x) }"), Recorder()
    built(tmp_path, model, sample=save_sample(tmp_path, x=normal(1, 1)), reporter=log)
    assert any(line.startswith("Trying 'x' [1, 480000] took") for line in log.lines)


POOLING = "(float[n, 3, h, w] x) => (y) { y = GlobalAveragePool(x) }"


def test_if_large_pictures_time_out_more_than_the_smallest_is_verified(tmp_path, monkeypatch):
    run = reference.Reference.run

    def slow(self, model, inputs, *more, **limits):
        if inputs["x"].size > 2 * 3 * 224 * 224:
            raise reference.TimedOut("stopped")
        return run(self, model, inputs, *more, **limits)

    monkeypatch.setattr(reference.Reference, "run", slow)
    dims, log = "n=1:8:8,h=1:224:500,w=1:224:500", Recorder()
    result = built(tmp_path, save_graph(tmp_path, POOLING), dims=dims, reporter=log)
    cases = [line for line in log.lines if line.startswith("Case")]
    assert any(line.endswith("224]") for line in cases), cases
    assert min(timing.shapes["x"][2] for timing in result.speed.timings) > 1


def decoder(folder, new="s", positions=64):
    """No axis has a telling name, and the past and new tokens share one table of positions."""
    text = f"""(int64[b, {new}] ids, float[b, t] seen, float[b, p, 4] cache)
        => (float[b, t, 4] y, float[b, t, 4] present) <int64 zero = {{0}}, int64 one = {{1}},
        int64[1] last = {{2}}> {{
        words = Gather(table, ids)
        present = Concat<axis = 1>(cache, words)
        shape = Shape(present) total = Gather(shape, one) places = Range(zero, total, one)
        extra = Gather(positions, places) placed = Add(present, extra)
        weights = Unsqueeze(seen, last) y = Mul(placed, weights)
    }}"""
    return save_graph(folder, text, table=normal(50, 4), positions=normal(positions, 4))


@each_backend
def test_a_decoder_takes_every_step_up_to_its_last_position(tmp_path, backend):
    result = built(tmp_path, decoder(tmp_path), backend)

    def step(past, new, seen=None):
        return complaint(result, ids=(2, new), seen=(2, seen or past + new), cache=(2, past, 4))

    assert [step(past, 1) for past in range(64)] == [None] * 64
    assert (step(0, 64), step(20, 20)) == (None, None)
    assert "outside every profile" in step(64, 1)
    assert "to be 5: axis 1 of 'cache' plus axis 1 of 'ids'" in step(3, 2, seen=4)


@each_backend
def test_a_mask_is_as_long_as_the_past_and_the_new_tokens(tmp_path, backend):
    result = built(tmp_path, CASES / "kv_cache_decoder.onnx", backend)
    for past in (0, 3, 1000):
        shapes = {"input_ids": (1, 2), "past_key_values_0_key": (1, 2, past, 4)}
        assert complaint(result, attention_mask=(1, past + 2), **shapes) is None
        assert complaint(result, attention_mask=(1, past + 3), **shapes)


def test_unnamed_axes_of_one_dimension_must_agree(tmp_path):
    text = """(float[?, ?] a, float[?, ?] b, float[?, ?] c) => (float[?, ?] y, float[?, ?] z) {
        y = Mul(a, b) z = Concat<axis = 1>(a, c)
    }"""
    result = built(tmp_path, save_graph(tmp_path, text))
    assert complaint(result, a=(2, 5), b=(2, 5), c=(2, 9)) is None
    assert complaint(result, a=(2, 5), b=(2, 1), c=(2, 9)) is None
    assert "is 5 in 'a' but 6 in 'b'" in complaint(result, a=(2, 5), b=(2, 6), c=(2, 9))


def test_a_first_axis_that_is_not_the_batch_is_a_length(tmp_path):
    text = "(float[n, 3, 4, 4] x, float[k, 4] boxes) => (y, z) { y = Relu(x) z = Relu(boxes) }"
    assert (
        complaint(built(tmp_path, save_graph(tmp_path, text)), x=(1, 3, 4, 4), boxes=(300, 4))
        is None
    )


def odd_length(folder, size):
    text = "(float[n, l] x) => (float[n, 1, k] y) { y = Reshape(x, shape) }"
    return save_graph(folder, text, shape=np.array([0, 1, size]))


@each_backend
def test_a_doubtful_guess_asks_for_a_sample_and_a_sample_settles_it(tmp_path, backend):
    model = odd_length(tmp_path, 577)
    assert "sample" in str(finding(built(tmp_path, model, backend), "profile_uncertain").fix)
    result = built(tmp_path, model, backend, sample=save_sample(tmp_path, x=normal(1, 577)))
    assert result.signature.profiles[0].inputs["x"] == Range((1, 577), (8, 577), (32, 577))
    assert not warnings(result)


@needs_rtx
def test_a_sample_past_the_usual_sizes_is_taken_at_any_batch(tmp_path):
    model = pictures(tmp_path, "{ y = Relu(x) }")
    result = built(
        tmp_path, model, "tensorrt", sample=save_sample(tmp_path, x=normal(1, 3, 8, 2000))
    )
    assert [complaint(result, x=(rows, 3, 8, 2000)) for rows in (1, 5, 100)] == [None] * 3
    assert finding(result, "new_sizes_compile").severity == "info"


@each_backend
@pytest.mark.parametrize(
    ("body", "shapes", "words"),
    [
        ("y = Add(x, z)", "x:1x4,z:3x4", "is at least 3 and axis 0 of 'x' at most 1"),
        ("y = Relu(x) w = Relu(z)", "x:2x4,z:3x4", "they must be equal"),
        ("y = Add(x, z)", "x:0x4,z:0x4", "always 0"),
    ],
)
def test_a_profile_that_no_request_can_satisfy_is_refused(tmp_path, backend, body, shapes, words):
    model = save_graph(tmp_path, f"(float[n, 4] x, float[n, 4] z) => (float[n, 4] y) {{ {body} }}")
    result = build(tmp_path, model, backend, opt_shapes=shapes)
    assert words in finding(result, "profile_unrunnable").message
    assert result.error


def test_tuning_keeps_the_services_own_profile(service):
    model = pictures(service.folder, "{ y = Conv(x, k) }", k=normal(2, 3, 5, 5))
    name = service.deploy(model)["model"]
    for _ in range(3):
        service.infer_arrays(name, {"x": normal(1, 3, 16, 16)})
    assert service.http.post(f"/models/{name}/tune?wait=true").status_code == 201


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("sampled", [None, 8000])
def test_rtx_takes_one_value_of_an_input_that_chooses_a_network(tmp_path, backend, sampled):
    text = """(float[n, 2, 16] x, int64 rate) => (float[n, 2, 14] y) <int64 usual = {16000}> {
        wide = Equal(rate, usual)
        y = If<then_branch = t () => (float[n, 2, 14] a) { a = Conv(x, k) },
            else_branch = e () => (float[n, 2, 14] b) { b = Conv(x, j) }>(wide)
    }"""
    model = save_graph(tmp_path, text, k=normal(2, 2, 3), j=normal(2, 2, 3, seed=1))
    sample = sampled and save_sample(tmp_path, x=normal(1, 2, 16), rate=np.array(sampled))
    result = built(tmp_path, model, backend, sample=sample)
    taken = []
    for rate in (8000, 16000):
        inputs = {"x": normal(3, 2, 16), "rate": np.array(rate)}
        with suppress(InvalidInput):
            Validator(result.signature).part(inputs, None)
            taken.append(rate)
            np.testing.assert_allclose(
                Reference(result.onnx)(inputs)["y"], Reference(model)(inputs)["y"], atol=1e-5
            )
    assert taken == ([sampled or 16000] if backend == "tensorrt" else [8000, 16000])
    assert warnings(result) == ["switch_fixed"] * (backend == "tensorrt")
    assert result.signature.batchable


def test_a_latent_has_smaller_sides_than_a_picture(tmp_path):
    text = "(float[n, 4, h, w] latent_sample) => (y) { y = Relu(latent_sample) }"
    message = finding(built(tmp_path, save_graph(tmp_path, text)), "default_profile").message
    assert "h=1:64:unbounded (run up to 192)" in message


@pytest.mark.parametrize(
    ("shape", "role"), [("n, h, 16", "length"), ("n, h, w", "spatial"), ("n, height", "spatial")]
)
def test_h_is_a_side_only_beside_w(shape, role):
    names = [None if name.isdigit() else name for name in shape.split(", ")]
    spec = TensorSpec("x", "FP32", tuple(FREE if name else 16 for name in names), tuple(names))
    assert Space([spec], (), {"x": Clues()}).axes[1].role == role
