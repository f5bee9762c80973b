"""Pictures are prepared as the files of transformers and timm say, or the upload is refused."""

import json

import numpy as np
import onnx
import pytest
from PIL import Image

from enginesmith.cli.exits import Failure
from enginesmith.core.signature import ImageInput, Signature
from enginesmith.core.tensors import TensorSpec
from enginesmith.doctor.graph.outline import Outline
from enginesmith.tasks.pictures.build.misreadings import picture_misreadings
from enginesmith.tasks.pictures.build.settings import settle_images
from enginesmith.tasks.pictures.options import parse_image
from enginesmith.tasks.pictures.serve.fitting import WrongSize, place
from tests.cli.test_published import chosen
from tests.support.models import graph
from tests.support.pictures import echo, encoded, noise, plain, send_pictures
from tests.support.service import output, refusal

PHOTO = Image.fromarray(noise(6, 9, 3)).resize((210, 140), Image.Resampling.BICUBIC)
DEPTH = {"size": 518, "keep_aspect_ratio": True, "ensure_multiple_of": 14}


def processor(name, **config):
    return {"preprocessor_config.json": {"image_processor_type": f"{name}ImageProcessor"} | config}


def timm(height=224, width=224, **config):
    return {"config.json": {"pretrained_cfg": {"input_size": [3, height, width]} | config}}


def option_for(folder, files, sides="H, W"):
    return chosen(folder, files | {"net.onnx": echo(f"N, 3, {sides}")})["image"]


def settled(folder, files):
    spec = TensorSpec("x", "FP32", (-1, 3, -1, -1))
    return settle_images(parse_image(option_for(folder, files)), [spec])["x"]


# A picture's size, the size that its library scales it to, and where that puts its corner.
@pytest.mark.parametrize(
    ("files", "picture", "scaled", "offset"),
    [
        (processor("ViT", size=224), (640, 427), (224, 224), (0, 0)),
        (processor("DeiT"), (640, 427), (256, 256), (-16, -16)),
        (processor("CLIP"), (640, 427), (335, 224), (-55, 0)),
        (processor("Bit", size={"shortest_edge": 236}), (500, 500), (236, 236), (-6, -6)),
        (processor("Bit", do_resize=False), (301, 200), (301, 200), (-38, 12)),
        (processor("Bit", do_center_crop=False), (640, 427), (335, 224), (0, 0)),
        (processor("ConvNext", size=224), (640, 427), (383, 256), (-79, -16)),
        (processor("ConvNext", size=384), (640, 427), (384, 384), (0, 0)),
        (processor("Levit"), (500, 500), (256, 256), (-16, -16)),
        (processor("PoolFormer"), (500, 500), (248, 248), (-12, -12)),
        (processor("ViT", do_resize=False), (97, 61), (97, 61), (0, 0)),
        (processor("GLPN"), (127, 95), (96, 64), (0, 0)),
        (processor("DPT", **DEPTH), (640, 480), (686, 518), (0, 0)),
        (processor("DPT", **DEPTH), (400, 300), (518, 392), (0, 0)),
        (processor("Detr"), (1920, 1080), (1333, 750), (0, 0)),
        (processor("Yolos", size=512), (640, 480), (672, 512), (0, 0)),
        (processor("Yolos"), (1920, 1080), (1328, 736), (0, 0)),
        (timm(crop_pct=1.0), (640, 427), (335, 224), (-56, 0)),
        (timm(160, 256), (640, 427), (292, 195), (-18, -18)),
        (timm(crop_pct=0.95, crop_mode="squash"), (640, 427), (235, 235), (-6, -6)),
        (timm(crop_pct=0.95, crop_mode="border"), (640, 427), (235, 157), (-6, 33)),
    ],
)
def test_sizes_and_crops_are_the_librarys(tmp_path, files, picture, scaled, offset):
    placed = place(picture, settled(tmp_path, files))
    assert (placed.scaled, placed.offset) == (scaled, offset)


@pytest.mark.parametrize(
    ("files", "right"),
    [
        (processor("RTDetr", image_mean=[0.4] * 3), {"mean": (0,)}),
        (processor("RfDetr"), {"resample": "linear"}),
        (processor("MobileViT"), {"channels": "bgr", "mean": (0,), "fill": 0}),
        (processor("EfficientNet", rescale_offset=True), {"mean": (1.5,) * 3, "std": (0.25,) * 3}),
        (
            {"preprocessor_config.json": {"size": 224}, "config.json": {"model_type": "resnet"}},
            {"crop_from": (256, 256), "resample": "bicubic"},
        ),
        (
            {"processor_config.json": {"image_processor": {"size": {"height": 8, "width": 4}}}},
            {"height": 8, "width": 4},
        ),
    ],
)
def test_what_a_file_leaves_out_is_its_processors_default(tmp_path, files, right):
    assert right.items() <= vars(settled(tmp_path, files)).items()


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (processor("Swin2SR"), "names Swin2SRImageProcessor"),
        (processor("ViT", auto_map={"AutoImageProcessor": "own.Own"}), "own code"),
        (processor("ViT", do_sharpen=True), "setting do_sharpen"),
        (processor("ViT", resample=4), "resample 4"),
        (processor("ViT", size={"longest_edge": 9}), "longest_edge"),
        (processor("ViT", size=256), "size of 256x256, but the graph takes only 224x224"),
        (processor("DPT", **DEPTH), "own proportions"),
        (processor("DPT", size=224, do_pad=True, size_divisor=30), "size_divisor"),
        (processor("Detr", pad_size={"height": 224, "width": 224}), "pad_size"),
        ({"preprocessor_config.json": {"size": 256, "crop_pct": 0.9}}, "image_processor_type"),
        (timm(crop_mode="rrc"), "crop_mode rrc"),
    ],
)
def test_what_is_not_known_is_refused_with_the_choice(tmp_path, files, cause):
    with pytest.raises(Failure) as raised:
        option_for(tmp_path, files, "224, 224")
    assert cause in str(raised.value)
    assert "--image" in str(raised.value)


def test_classes_are_named_by_their_numbers(tmp_path):
    config = timm()["config.json"] | {"id2label": {"2": "c", "0": "a"}}
    found = chosen(tmp_path, {"config.json": config, "net.onnx": echo("N, 3, H, W")})
    assert found["labels"] == ["a", "1", "c"]


def test_no_picture_is_shrunk_that_the_library_would_not_shrink(tmp_path):
    with pytest.raises(WrongSize, match="larger max_side"):
        place((3000, 500), settled(tmp_path, processor("DPT", **DEPTH)))


@pytest.mark.parametrize("mode", ["squash", "border"])
def test_timms_crop_modes_reach_the_graph(service, tmp_path, mode):
    mean = np.float32([0.2, 0.4, 0.6])
    files = timm(32, 32, crop_pct=0.88, crop_mode=mode, mean=[0.2, 0.4, 0.6], std=[1] * 3)
    model = service.deploy(echo("N, 3, 32, 32"), image=option_for(tmp_path, files, "32, 32"))
    right = np.tile(mean * 255, (32, 32, 1))
    if mode == "squash":
        right[:] = np.asarray(PHOTO.resize((36, 36)))[2:34, 2:34]
    else:
        right[4:28] = np.asarray(PHOTO.resize((36, 24)))[:, 2:34]
    seen = output(send_pictures(service, model["model"], encoded(PHOTO)))[0].transpose(1, 2, 0)
    assert np.abs((seen + mean) * 255 - right).max() < 1.01


def test_a_model_that_scales_nothing_takes_only_its_own_size(service, tmp_path):
    image = option_for(tmp_path, processor("ViT", do_resize=False, do_normalize=False), "8, 12")
    assert json.loads(image)["fit"] == "none"
    model, pixels = service.deploy(echo(), image=image)["model"], noise(8, 12, 3)
    seen = output(send_pictures(service, model, encoded(pixels)))[0]
    assert np.allclose(seen * 255, pixels.transpose(2, 0, 1), atol=0.01)
    assert "12 by 8" in refusal(send_pictures(service, model, plain("red")), 422, "invalid_image")


@pytest.mark.parametrize(
    ("weight", "result", "image", "cause"),
    [
        ("deit.w", "y", ImageInput(224, 224, "crop", 0.875), "DeiT"),
        ("w", "predicted_depth", ImageInput(518, 518), "proportions"),
        ("vit.w", "y", ImageInput(1328, 1328, "limit", multiple_of=16), "YOLOS"),
        ("w", "y", ImageInput(224, 224, "crop", round(224 / 236, 6)), "one pixel less"),
        ("vit.w", "y", ImageInput(224, 224, "crop", 0.875), None),
        ("w", "y", ImageInput(224, 224), None),
    ],
)
def test_a_stored_misreading_is_found(tmp_path, weight, result, image, cause):
    model = graph(f"""g (float[N, 3, H, W] x) => (float[N, 3, H, W] {result})
        <float "{weight}" = {{2}}> {{ {result} = Mul(x, "{weight}") }}""")
    onnx.save(model, path := tmp_path / "model.onnx")
    found = picture_misreadings(Signature([], [], [], images={"x": image}), Outline(path))
    assert [cause in message for message, _ in found] == [True] * bool(cause)
