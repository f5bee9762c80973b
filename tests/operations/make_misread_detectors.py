"""Saves the data folder that test_misread_detectors.py opens. Name the `app` folder of 0.2.0:

python -m tests.operations.make_misread_detectors FOLDER
"""

import os
import sys
from pathlib import Path

import numpy as np

from tests.operations.make_release import save_data
from tests.support.detectors import answering, rt_detr, yolo_with
from tests.support.pictures import labels_file

ARCHIVE = Path(__file__).with_name("misread-detectors-0.2.0.tar.xz")


def models():
    logits = np.tile([-5.0, -4, -6, -7], (9, 1))
    logits[3, 1] = 2
    cells = np.tile([0.5, 0.5, 2, 2, 0.01, 0.1, 0.2, 0.3], (84, 1))
    cells[80, 4:] = 0.9
    return {
        "rtdetr": rt_detr(head="RTDETRDecoder"),
        "detr_sigmoid": answering(64, dets=np.full((9, 4), 0.4), labels=logits),
        "yolox": answering(64, y=cells),
        "segment": yolo_with("segment"),
    }


def fill(service):
    for name, model in models().items():
        files = [labels_file()] * (name != "segment")
        service.deploy(model, name=name, task="detect", refit="true", files=files)


if __name__ == "__main__":
    os.environ["PYTHONPATH"] = os.path.abspath(sys.argv[1])
    save_data(ARCHIVE, fill)
