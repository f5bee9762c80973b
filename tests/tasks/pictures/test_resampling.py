"""The SIMD resizer gives the pixels of the libraries that models are trained with."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from enginesmith.core.signature import ImageInput
from enginesmith.tasks.pictures.serve.fitting import place
from enginesmith.tasks.pictures.serve.resampling import resized
from tests.support.pictures import noise

SIDES = st.integers(1, 150)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.tuples(SIDES, SIDES),
    st.tuples(SIDES, SIDES),
    st.sampled_from(["crop", "squash", "border", "centre"]),
    st.sampled_from(["bilinear", "bicubic", "lanczos"]),
    st.sampled_from(["L", "RGB"]),
)
def test_a_part_is_as_if_pillow_had_scaled_the_whole(sides, size, fit, resample, mode):
    picture = Image.fromarray(noise(*sides, 3)).convert(mode)
    placed = place(picture.size, ImageInput(*size, fit, 0.9))
    kind = Image.Resampling[resample.upper()]
    whole = picture.resize((placed.scaled[0], picture.height), kind).resize(placed.scaled, kind)
    left, top = (max(-edge, 0) for edge in placed.offset)
    right = np.asarray(whole, int)[top : top + placed.shown[1], left : left + placed.shown[0]]
    errors = np.abs(resized(picture, placed.kept, placed.shown, resample) - right)
    assert errors.max() <= 2
    assert np.count_nonzero(errors) <= 12 + errors.size / 10


def test_linear_reads_only_the_two_nearest_pixels_as_opencv_does():
    line = Image.fromarray(np.uint8([[255, 10, 30, 255, 255, 100, 200, 255]]))
    assert np.asarray(resized(line, (0, 0, 8, 1), (2, 1), "linear")).tolist() == [[20, 150]]
    assert np.asarray(resized(line, (0, 0, 8, 1), (2, 1), "nearest-exact")).tolist() == [[30, 200]]
