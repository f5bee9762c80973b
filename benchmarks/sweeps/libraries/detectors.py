"""The detectors of transformers."""

import numpy as np
import torch
import transformers

from benchmarks.sweeps.libraries.case import Case
from benchmarks.sweeps.libraries.inputs import encoded, pictures
from benchmarks.sweeps.libraries.pictures import RESNET, VIT, settled

_DETR = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "num_queries": 20}
_DETR |= {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
_DETR |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
_LIMITED = {"size": {"shortest_edge": 128, "longest_edge": 208}}


def question(picture, name, found, **asked):
    """Asks for about the best ten of the library's boxes, which come in any order."""
    for one in (one for one in found if "angle" not in one):
        one["box"] = np.clip(one["box"], 0, picture.size * 2).tolist()
    found = [one for one in found if all(np.greater(one["box"][2:], one["box"][:2]))]
    found.sort(key=lambda one: -one["score"])
    threshold = found[:10][-1]["score"] * 0.98
    sent = {"input": name, "sent": encoded(picture), "side": max(picture.size), "asked": asked}
    return sent | {"kind": "detect", "threshold": threshold, "right": found[:100]}


def detector(family, config, processor=None, **settings):
    def make(folder):
        kind = getattr(transformers, f"{family}ForObjectDetection")
        model = kind(kind.config_class(**config(), num_labels=5)).eval()
        # Their heads start with no weights, or with a strong bias towards "nothing".
        for name, weight in model.named_parameters():
            if "query_position" in name or "detection_tokens" in name:
                torch.nn.init.normal_(weight)
            elif any(head in name for head in ("class_", "score_head", "bbox_")):
                torch.nn.init.normal_(weight, std=0.2)
        settled(model, side=128).save_pretrained(folder)
        saver = getattr(transformers, f"{processor or family}ImageProcessor")
        saver(**settings).save_pretrained(folder)

    return make


def by_transformers(source):
    model = transformers.AutoModelForObjectDetection.from_pretrained(source)
    processor, questions = transformers.AutoImageProcessor.from_pretrained(source), []
    for picture in pictures():
        outputs = model(**processor(picture, return_tensors="pt"))
        (found,) = processor.post_process_object_detection(outputs, 0.0, [picture.size[::-1]])
        rows = zip(*(found[key].tolist() for key in ("labels", "scores", "boxes")), strict=True)
        boxes = [dict(zip(("index", "score", "box"), row, strict=True)) for row in rows]
        questions.append(question(picture, "pixel_values", boxes))
    return questions


def _detr():
    backbone = transformers.ResNetConfig(**RESNET, out_features=["stage4"])
    return _DETR | {"backbone_config": backbone, "init_std": 0.2}


def _rt_detr():
    backbone = transformers.RTDetrResNetConfig(**RESNET, out_indices=[2, 3, 4])
    sizes = {"encoder_in_channels": [16, 24, 32], "decoder_in_channels": [32] * 3}
    return _DETR | sizes | {"backbone_config": backbone, "encoder_hidden_dim": 32}


def _yolos():
    return VIT | {"image_size": [128, 208], "num_detection_tokens": 20}


_DETECTORS = {
    "detr": ("softmax scores, free sizes", detector("Detr", _detr, **_LIMITED)),
    "conditional-detr": ("sigmoid scores", detector("ConditionalDetr", _detr, **_LIMITED)),
    "rt-detr": (
        "sigmoid, stretched",
        detector("RTDetr", _rt_detr, size={"height": 128, "width": 128}),
    ),
    "yolos": ("whole patches", detector("Yolos", _yolos, **_LIMITED)),
}

CASES = [Case(name, "transformers", *rest, by_transformers) for name, rest in _DETECTORS.items()]
