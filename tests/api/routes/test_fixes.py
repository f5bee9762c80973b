"""A finding's `options` mend the build when a rebuild sends them, and lose nothing."""

import json

import pytest

from tests.support.builds import needs_rtx
from tests.support.models import graph, positions, profile_of, scale

SHORT = profile_of(x=([1, 1], [2, 2], [4, 3]))
DETERMINANT = "g (float[N, 2, 2] x) => (float[N] y) { y = Det(x) }"


def finding(build, code):
    return next(one for one in build["findings"] if one["code"] == code)


def failed(service, model, **options):
    build = service.upload(model, **options).json()["build"]
    assert build["state"] == "failed"
    return build


def follow(service, build, code):
    """Rebuilds with the options of a finding, and returns the new build."""
    path = f"/models/{build['model']}/versions/{build['version']}/builds?wait=true"
    response = service.http.post(path, json=finding(build, code)["options"])
    assert response.status_code == 201, response.text
    return response.json()["build"]


def largest(build, name="x"):
    return {profile: ranges[name]["max"] for profile, ranges in build["profiles"].items()}


def test_profiles_that_the_model_cannot_run_are_mended_beside_the_others(service):
    long, wide = (profile_of(x=([1, 1], [2, 4], [rows, 9])) for rows in (2, 16))
    profiles = json.dumps({"long": long, "short": SHORT, "wide": wide})
    build = follow(service, failed(service, positions(6), profiles=profiles), "profile_unrunnable")
    assert list(largest(build).items()) == [("long", [2, 6]), ("short", [4, 3]), ("wide", [16, 6])]


def test_profiles_that_contradict_the_model_are_mended_beside_the_others(service):
    right = profile_of(x=([1, 4], [2, 4], [2, 4]))
    profiles = {"right": right, "narrow": SHORT, "flat": profile_of(x=([4], [4], [4]))}
    refused = failed(service, scale(), profiles=json.dumps(profiles))
    build = follow(service, refused, "profile_mismatch")
    assert largest(build) == {"right": [2, 4], "narrow": [4, 4], "flat": [1, 4]}


def test_a_mended_profile_keeps_what_dims_stated(service):
    refused = failed(service, positions(6), dims="N=1:2:5,L=1:4:9")
    assert largest(follow(service, refused, "profile_unrunnable")) == {"default": [5, 6]}


@needs_rtx
def test_ranges_of_values_join_every_profile_and_input(service):
    model = graph("""g (float[N] x, int64[1] a, int64[1] b) => (float[N] y, float[A] p, float[B] q)
        { y = Relu(x) p = ConstantOfShape(a) q = ConstantOfShape(b) }""")
    profiles = {name: profile_of(x=([1], [2], [rows])) for name, rows in (("few", 2), ("many", 9))}
    refused = failed(service, model, backend="tensorrt", profiles=json.dumps(profiles))
    build = follow(service, refused, "shape_tensor_needs_values")
    assert largest(build) == {"few": [2], "many": [9]}
    assert largest(build, "a") == largest(build, "b") == {"few": [64], "many": [64]}


def test_the_profiles_to_edit_hold_the_stated_ones_too(service):
    build = service.deploy(positions(6), profiles=json.dumps({"short": SHORT, "open": {}}))
    chosen = finding(build, "default_profile")
    assert json.loads(chosen["fix"].partition("profiles=")[2]).keys() == {"short", "open"}
    assert chosen["options"] == {}


def test_dims_for_a_fixed_batch_move_to_the_freed_axis(service):
    refused = failed(service, scale(shape="1, 4"), dims="rows=1:2:6")
    assert largest(follow(service, refused, "unknown_dimension")) == {"default": [6, 4]}


@pytest.mark.parametrize(
    ("inputs", "can_batch"),
    [
        ("float[1, 4] x, float[1, 4] k", True),
        # Requests with equal scalars share a run.
        ("float[1, 4] x, float k", True),
        ("float x, float k", False),
        ("float[1, 2, 80] x, float[2, 80] k", False),
    ],
)
def test_a_free_batch_is_offered_only_where_requests_then_share_a_run(service, inputs, can_batch):
    output = inputs.partition(" x")[0]
    build = service.deploy(graph(f"g ({inputs}) => ({output} y) {{ y = Mul(x, k) }}"))
    if can_batch:
        assert follow(service, build, "not_batchable")["batching"]
    else:
        found = finding(build, "not_batchable")
        assert (found["fix"], found["options"]) == (None, {})


@needs_rtx
def test_a_build_that_has_fallen_back_does_not_offer_to(service):
    refused = failed(service, graph(DETERMINANT), backend="tensorrt")
    assert finding(refused, "unsupported_operator")["options"] == {"fallback": "true"}
    cause = finding(follow(service, refused, "unsupported_operator"), "unsupported_operator")
    assert cause["options"] == {}
    assert "fallback" not in cause["fix"]


@needs_rtx
@pytest.mark.parametrize("fallback", ["true", "false"])
def test_onnxruntime_is_not_offered_for_a_model_that_it_cannot_load(service, fallback):
    model = graph("g (float[N] x) => (float[N] y) { y = com.microsoft.Unheard(x) }")
    model.opset_import.add(domain="com.microsoft", version=1)
    build = failed(service, model, backend="tensorrt", fallback=fallback)
    assert finding(build, "unsupported_operator")["fix"].startswith("Upload the model as it was")
    assert [one["options"] for one in build["findings"] if one["options"]] == []
    assert "fallback=" not in build["error"]
    assert "backend=" not in build["error"]
