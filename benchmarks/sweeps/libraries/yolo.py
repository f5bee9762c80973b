"""The detectors of Ultralytics. It is AGPL, so only this file imports it, and only to prepare."""

import os
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.sweeps.libraries.case import Case
from benchmarks.sweeps.libraries.detectors import question
from benchmarks.sweeps.libraries.inputs import pictures

_SIDE, _IOU = 128, 0.45


def _open(file, **options):
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false")
    os.environ.setdefault("YOLO_CONFIG_DIR", tempfile.gettempdir())
    import ultralytics

    return ultralytics.RTDETR(file) if "rtdetr" in file else ultralytics.YOLO(file, **options)


def _make(name, options, folder):
    model = _open(f"{name}.yaml")
    network = model.model.eval()
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
            layer.weight.fill_(0.4)
            layer.train()
    # A new head finds nothing, and gives every box the same size.
    for key, weight in network.model[-1].named_parameters():
        if "cv3" in key and ".2." in key[-10:]:
            weight.fill_(-2.2) if key.endswith("bias") else weight.mul_(4)
        elif "cv2" in key and key.endswith(".2.bias") and len(weight) == 64:
            weight.copy_(-0.6 * torch.arange(16.0).repeat(4))
    pixels = np.stack([picture.resize((_SIDE, _SIDE)) for picture in pictures()])
    network(torch.tensor(pixels).permute(0, 3, 1, 2) / 255)
    network.eval().pt_path = str(folder / f"{name}.pt")
    model.export(format="onnx", imgsz=_SIDE, simplify=False, **options)


def _questions(name, task, source):
    model, questions = _open(str(Path(source, f"{name}.onnx")), task=task), []
    # A seeded network would magnify how OpenCV and Pillow round, so these need only padding.
    for picture in pictures():
        picture.thumbnail((_SIDE, _SIDE))
        picture = picture.resize((_SIDE, _SIDE)) if "rtdetr" in name else picture
        settings = {"imgsz": _SIDE, "rect": False, "retina_masks": True, "max_det": 60}
        (result,) = model.predict(picture, conf=0.001, iou=_IOU, device="cpu", **settings)
        questions.append(question(picture, "images", _found(result)))
    return questions


def _found(result):
    boxes = result.boxes if result.obb is None else result.obb
    columns = {"index": boxes.cls.int().tolist(), "score": boxes.conf.tolist()}
    if result.obb is None:
        columns["box"] = boxes.xyxy.tolist()
    else:
        centres, sides, angles = boxes.xywhr.split(2, dim=1)
        columns["box"] = torch.cat([centres - sides / 2, centres + sides / 2], 1).tolist()
        columns["angle"] = angles.ravel().tolist()
    if result.keypoints is not None:
        columns["keypoints"] = result.keypoints.data.tolist()
    if result.masks is not None:
        columns["mask"] = [_runs(mask.numpy()) for mask in result.masks.data]
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _runs(mask):
    """Writes a mask in COCO's uncompressed form."""
    changes = np.flatnonzero(np.diff(mask.ravel("F").astype(bool), prepend=False))
    return {"size": mask.shape, "counts": np.diff([0, *changes, mask.size]).tolist()}


def _case(suffix, covers, name, task, **options):
    make, questions = partial(_make, name, options), partial(_questions, name, task)
    flags, file = ("--task", "detect"), f"{name}.onnx"
    return Case(f"yolo-{suffix}", "Ultralytics", covers, make, questions, flags, file=file)


CASES = [
    _case("boxes", "boxes, with NMS", "yolov8n", "detect"),
    _case("masks", "masks", "yolov8n-seg", "segment"),
    _case("keypoints", "key points", "yolov8n-pose", "pose"),
    _case("rotated", "rotated boxes", "yolov8n-obb", "obb"),
    _case("end-to-end", "YOLO26's masks, with no NMS", "yolo26n-seg", "segment", nms=False),
    _case("rt-detr", "RT-DETR", "yolov8n-rtdetr", "detect"),
]
