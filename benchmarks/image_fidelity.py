"""Compares served pictures with microsoft/resnet-50 under its own preprocessing.

Needs torch, transformers and httpx, a running service, and that model as ONNX, which
sweeps/export_models.py writes:

    python benchmarks/image_fidelity.py URL resnet50.onnx PICTURE...
"""

import sys
from pathlib import Path

import httpx
import numpy as np
import torch
import transformers
from PIL import Image

SOURCE, NAME = "microsoft/resnet-50", "resnet50-fidelity"


def main(url, export, *pictures):
    model = transformers.AutoModelForImageClassification.from_pretrained(SOURCE)
    processor = transformers.ConvNextImageProcessorPil.from_pretrained(SOURCE)
    labels = [model.config.id2label[index] for index in range(model.config.num_labels)]
    http = httpx.Client(base_url=url, timeout=None)
    files = {"file": Path(export).read_bytes(), "labels": "\n".join(labels).encode()}
    fields = {"name": NAME, "image": "imagenet"}
    http.post("/models?wait=true", data=fields, files=files).raise_for_status()

    errors, agreements = [], 0
    for path in map(Path, pictures):
        with torch.no_grad():
            inputs = processor(Image.open(path).convert("RGB"), return_tensors="pt")
            expected = model(**inputs).logits[0].numpy()
        fields = {"model": NAME, "top_k": len(labels)}
        reply = http.post("/infer", data=fields, files={"input": path.read_bytes()})
        (classes,) = reply.raise_for_status().json()["outputs"]["logits"]["classes"]
        errors.append(max(abs(one["score"] - expected[one["index"]]) for one in classes))
        agrees = [one["label"] for one in classes[:5]] == [
            labels[index] for index in np.argsort(-expected)[:5]
        ]
        agreements += agrees
        print(f"{path.name:24} {errors[-1]:.6f} {agrees!s:5} {classes[0]['label']}")
    print(f"The top five agree, in order, for {agreements} of {len(errors)} pictures.")
    print(f"The worst logit is off by {np.median(errors):.2g} (median), {max(errors):.2g} (most).")


if __name__ == "__main__":
    main(*sys.argv[1:])
