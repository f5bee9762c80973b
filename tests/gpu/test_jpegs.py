"""JPEGs that are decoded and resized on the GPU, against the CPU's pixels."""

import json
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from itertools import product

import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.support.pictures import echo, encoded, noise, send_pictures
from tests.support.service import Service, output, refusal

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        not (find_spec("nvidia") and find_spec("nvidia.nvimgcodec")), reason="needs the extra jpeg"
    ),
]

FITS = {
    "crop": {"fit": "crop", "crop_fraction": 0.875, "resample": "bicubic"},
    "letterbox": {"fit": "letterbox"},
}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Two services whose models answer with their pixels. The second decodes on the CPU."""
    folder = tmp_path_factory.mktemp("jpegs")
    with Service(folder / "gpu", gpu_jpeg=True) as gpu, Service(folder / "cpu") as cpu:
        for name, fit in FITS.items():
            image = json.dumps({"scale": 1, **fit})
            gpu.deploy(echo("N, 96, 128, 3"), name=name, image=image)
            cpu.deploy(echo("N, 96, 128, 3"), name=name, image=image, backend="onnxruntime")
        yield gpu, cpu
        assert "The CPU decodes" not in gpu.log


def photo(size, seed=0, mode="RGB", orientation=1, **options):
    picture = Image.fromarray(noise(12, 16, 3, seed=seed)).resize(size).convert(mode)
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    return encoded(picture, "JPEG", exif=exif, quality=90, **options)


def differences(pair, model, *files):
    ours, expected = (send_pictures(service, model, *files) for service in pair)
    assert ours.json().get("pictures") == expected.json()["pictures"], ours.text
    return np.abs(output(ours) - output(expected))


@pytest.mark.parametrize("model", FITS)
def test_the_pixels_are_those_of_the_cpu_but_for_rounding(pair, model):
    files = [photo((333, 250), orientation=turn) for turn in range(1, 9)]
    files += [photo(size) for size in ((1920, 1080), (65, 49), (128, 96), (301, 2000))]
    files += [photo((500, 375), subsampling=kind) for kind in ("4:4:4", "4:2:2")]
    files += [photo((500, 375), progressive=True), photo((500, 375), mode="L")]
    with ThreadPoolExecutor(16) as pool:
        found = list(pool.map(lambda file: differences(pair, model, file), files))
    print([(int(one.max()), round(float(one.mean()), 3)) for one in found])
    assert max(one.max() for one in found) <= 4
    assert max(one.mean() for one in found) < 0.6
    # The two decoders round differently, so equal pixels would show that the CPU did it.
    assert all(one.any() for one in found[:9])


def test_other_pictures_are_left_to_the_cpu(pair):
    files = [photo((90, 70), mode="CMYK"), photo((90, 70), keep_rgb=True), encoded(noise(9, 9, 3))]
    found = differences(pair, "crop", *files, photo((1, 1)), photo((500, 375)))
    assert (found[:3].max(), found.max() <= 4) == (0, True)
    refusal(send_pictures(pair[0], "crop", photo((500, 375))[:-999]), 422, "invalid_image")


DAMAGE = {
    "short": lambda head, _: head + b"\xff\xd9",
    "marker": lambda head, tail: head + b"\xff\xd9" + tail,
    "junk": lambda head, tail: head + b"\xff\x00" * 200 + tail[400:],
}


@pytest.mark.parametrize("size", [(640, 480), (1920, 1080)])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_a_damaged_file_shows_nothing_of_earlier_pictures(pair, size, options):
    whole = photo(size, **options)
    parts, seen = (whole[: len(whole) // 3], whole[len(whole) // 3 :]), set()
    for seed, kind in product(range(1, 4), DAMAGE):
        assert differences(pair, "crop", *[photo(size, seed, **options)] * 16).max() <= 4
        reply = send_pictures(pair[0], "crop", DAMAGE[kind](*parts))
        seen.add((kind, reply.text if reply.status_code == 422 else output(reply).tobytes()))
    assert len(seen) == len(DAMAGE)
