"""The Try view draws a detector's objects where they are."""

import io

import numpy as np
from PIL import ExifTags, Image

from tests.console.browsing import as_file, expect
from tests.support.detectors import answering, scene, yolo_with

SCENE = scene((256, 128), red=(32, 8, 96, 72))


def send(console, service, model, *files):
    console.visit(f"models/{service.deploy(model, task='detect')['model']}/try")
    expect(console.button("Send")).to_be_visible()
    console.drop(*(as_file(*file) for file in files))
    console.button("Send").click()
    return [console.field(f"Detections in {name}") for name, _ in files]


def saved(kind, orientation=1):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.open(io.BytesIO(SCENE)).save(file := io.BytesIO(), kind, exif=exif, lossless=True)
    return f"{orientation}.{kind.lower()}", file.getvalue()


def test_masks_lie_on_their_objects_however_the_file_is_turned(console, service):
    turned = [saved("WEBP", n) for n in (2, 3, 5, 6, 7, 8)] + [saved("PNG", 6)]
    *shown, tiff = send(console, service, yolo_with("segment"), *turned, saved("TIFF"))
    expect(tiff).to_contain_text("cannot show the picture")
    for answer in shown:
        expect(answer).to_contain_text("pixels")
        expect(answer.locator("image")).to_be_visible()
        pixels = Image.open(io.BytesIO(answer.locator(".mask").screenshot())).convert("RGB")
        red, green, _ = np.median(np.asarray(pixels), (0, 1))
        assert red > 100 > green


def test_key_points_and_angles_are_drawn(console, service):
    (answer,) = send(console, service, yolo_with("pose"), ("a.png", SCENE))
    expect(answer).to_contain_text("2 of 2 seen")
    expect(answer.locator("circle").first).to_have_attribute("cx", "64")
    (answer,) = send(console, service, yolo_with("obb"), ("b.png", SCENE))
    expect(answer).to_contain_text("28.6°")
    assert answer.locator("g.first").get_attribute("transform").startswith("rotate(28.6")


def test_objects_past_the_list_are_drawn_and_counted(console, service):
    model = answering(64, y=np.tile([8, 20, 30, 40, 0.9, 0], (70, 1)))
    (answer,) = send(console, service, model, ("a.png", SCENE))
    expect(answer).to_contain_text("The best 50 of 70 are listed, and all are drawn.")
    expect(answer.locator("rect")).to_have_count(70)
