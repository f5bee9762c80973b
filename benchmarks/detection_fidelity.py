"""Compares served boxes with facebook/detr-resnet-50 under its own pre- and post-processing.

Needs torch, transformers, timm and httpx, and a running service:

    python -m benchmarks.detection_fidelity URL PICTURE...
"""

import sys
import tempfile
from pathlib import Path

import httpx
import numpy as np
import torch
import transformers
from PIL import Image

from benchmarks.sweeps.published.prepare.sources import Call, trace

SOURCE, NAME = "facebook/detr-resnet-50", "detr-fidelity"
THRESHOLD = 0.5


def upload(http, model):
    outputs = ["logits", "pred_boxes"]
    module = Call(model, lambda m, pixels: tuple(m(pixels)[name] for name in outputs))
    labels = [model.config.id2label.get(index, "") for index in range(model.config.num_labels)]
    axes = {"pixel_values": {0: "batch", 2: "height", 3: "width"}}
    with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
        example = {"pixel_values": np.zeros((2, 3, 256, 320), np.float32)}
        trace(module, file.name, example, axes | {name: {0: "batch"} for name in outputs}, outputs)
        files = {"file": file, "labels": "\n".join(labels).encode()}
        reply = http.post("/models?wait=true", data={"name": NAME, "task": "detect"}, files=files)
    assert reply.status_code == 201, reply.text


def main(url, *pictures):
    model = transformers.DetrForObjectDetection.from_pretrained(SOURCE).eval()
    processor = transformers.DetrImageProcessorPil.from_pretrained(SOURCE)
    http = httpx.Client(base_url=url, timeout=None)
    upload(http, model)
    boxes, scores, agreements = [], [], 0
    for path in map(Path, pictures):
        picture = Image.open(path).convert("RGB")
        with torch.no_grad():
            answer = model(**processor(picture, return_tensors="pt"))
        (right,) = processor.post_process_object_detection(answer, THRESHOLD, [picture.size[::-1]])
        order = right["scores"].argsort(descending=True)
        fields = {"model": NAME, "threshold": THRESHOLD}
        reply = http.post("/infer", data=fields, files={"pixel_values": path.read_bytes()})
        (found,) = reply.raise_for_status().json()["detections"]
        agrees = [one["index"] for one in found] == right["labels"][order].tolist()
        agreements += agrees
        for one, place in zip(found, order, strict=True) if agrees else ():
            within = right["boxes"][place].numpy().clip(0, picture.size * 2)
            boxes.append(np.abs(within - one["box"]).max())
            scores.append(abs(right["scores"][place].item() - one["score"]))
        print(f"{path.name:24} {agrees!s:5} {[one['label'] for one in found]}")
    print(f"The objects agree, in order, for {agreements} of {len(pictures)} pictures.")
    print(f"Of {len(boxes)}, the worst is off by {max(boxes):.2g} pixels, and {max(scores):.2g}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
