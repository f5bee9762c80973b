"""The picture classifiers and encoders of timm and transformers, and models of two towers."""

from functools import partial
from pathlib import Path

import timm
import torch
import transformers

from benchmarks.sweeps.libraries import vocabularies
from benchmarks.sweeps.libraries.case import Case
from benchmarks.sweeps.libraries.inputs import TEXTS, encoded, pictures
from benchmarks.sweeps.libraries.text import SMALL, vectors

VIT = SMALL | {"image_size": 64, "patch_size": 16}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16, 24, 32], "depths": [1, 1, 1, 1]}
_HF = "transformers"


def settled(model, side=64, channels=3):
    """Gives batch normalization real statistics. Without them, a seeded model's signal dies out."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
            torch.nn.init.ones_(layer.weight)
            layer.train()
    coarse = torch.randn(8, channels, 8, 8)
    model(torch.nn.functional.interpolate(coarse, (side, side), mode="bilinear"))
    return model.eval()


def of_timm(architecture, classes=10, arguments=None, **settings):
    def make(folder):
        model = timm.create_model(architecture, num_classes=classes, **arguments or {}).eval()
        shape = {"input_size": (3, 64, 64), "test_input_size": None} | settings
        model.pretrained_cfg = model.pretrained_cfg | shape
        settled(model, channels=shape["input_size"][0])
        timm.models.save_for_hf(model, folder, model_args=arguments, safe_serialization=True)

    return make


def of_transformers(kind, config, processor, **settings):
    """Returns the maker of a model, by the names of its class and of its image processor."""

    def make(folder):
        model = getattr(transformers, kind)
        settled(model(model.config_class(**config)).eval()).save_pretrained(folder)
        getattr(transformers, f"{processor}ImageProcessor")(**settings).save_pretrained(folder)

    return make


def two_towers(family, tokenizer, length, **settings):
    def make(folder):
        tokens, model = tokenizer(), getattr(transformers, f"{family}Model")
        ids = {f"{one}_token_id": getattr(tokens, f"{one}_token_id") for one in ("pad", "eos")}
        text = SMALL | ids | {"vocab_size": len(tokens), "max_position_embeddings": length}
        model(model.config_class(text_config=text, vision_config=VIT)).save_pretrained(folder)
        getattr(transformers, f"{family}ImageProcessor")(**settings).save_pretrained(folder)
        tokens.save_pretrained(folder)

    return make


def _question(rows, is_vector):
    right = torch.nn.functional.normalize(rows.flatten(1)) if is_vector else rows
    question = {"kind": "picture", "input": "pixel_values", "sent": [*map(encoded, pictures())]}
    return [question | {"output": "embedding" if is_vector else "logits", "right": right.tolist()}]


def by_timm(source):
    place = "local-dir" if Path(source).is_dir() else "hf-hub"
    model = timm.create_model(f"{place}:{source}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    mode = "L" if model.pretrained_cfg["input_size"][0] == 1 else "RGB"
    rows = model(torch.stack([transform(picture.convert(mode)) for picture in pictures()]))
    return _question(rows, is_vector=not model.num_classes)


def by_transformers(source, output="logits", kind="AutoModelForImageClassification", method=None):
    model = getattr(transformers, kind).from_pretrained(source)
    processor = transformers.AutoImageProcessor.from_pretrained(source)
    run = getattr(model, method) if method else model
    rows = [run(**processor(picture, return_tensors="pt"))[output] for picture in pictures()]
    return _question(torch.cat(rows), is_vector=output != "logits")


def by_text_tower(source, padding=True):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokens = tokenizer(TEXTS, padding=padding, truncation=True, return_tensors="pt")
    rows = transformers.AutoModel.from_pretrained(source).get_text_features(**tokens).pooler_output
    return [vectors(torch.nn.functional.normalize(rows))]


def _square(side):
    return {"height": side, "width": side}


def _classifier(family, config, processor, **settings):
    kind = f"{family}ForImageClassification"
    return of_transformers(kind, config | {"num_labels": 10}, processor, **settings)


_pooled = partial(by_transformers, output="pooler_output", kind="AutoModel")
_by_image_tower = partial(_pooled, method="get_image_features")
_CROPPED = {"size": {"shortest_edge": 73}, "crop_size": _square(64)}
_clip = two_towers("CLIP", vocabularies.clip, 77, size={"shortest_edge": 64}, crop_size=_square(64))
_unmasked = partial(vocabularies.unigram, model_input_names=["input_ids"])
_siglip = two_towers("Siglip", _unmasked, 64, size=_square(64))
_TIMM_VIT = {"img_size": 64, "depth": 1, "embed_dim": 48}

_TIMM = {
    "center": ("crop from the centre", of_timm("test_resnet", crop_pct=0.875)),
    "whole": ("crop_pct 1, bilinear", of_timm("test_resnet", crop_pct=1, interpolation="bilinear")),
    "squash": ("squash", of_timm("test_efficientnet", crop_mode="squash", crop_pct=0.9)),
    "border": ("border", of_timm("test_resnet", crop_mode="border", crop_pct=0.9)),
    "oblong": ("an oblong input", of_timm("test_resnet", input_size=(3, 64, 96), crop_pct=0.9)),
    "grey": (
        "one channel",
        of_timm("test_resnet", 10, {"in_chans": 1}, input_size=(1, 64, 64), mean=[0.4], std=[0.3]),
    ),
    "vit": ("a ViT", of_timm("vit_tiny_patch16_224", 10, _TIMM_VIT)),
    "features": ("no head, so vectors", of_timm("test_resnet", 0)),
}
_CLASSIFIERS = {
    "vit": ("stretched", _classifier("ViT", VIT, "ViT", size=_square(64))),
    "deit": (
        "stretched, then cropped",
        _classifier("DeiT", VIT, "DeiT", size=_square(80), crop_size=_square(64)),
    ),
    "resnet": (
        "crop_pct",
        _classifier("ResNet", RESNET, "ConvNext", size={"shortest_edge": 64}, crop_pct=0.875),
    ),
    "unresized": ("do_resize: false", _classifier("ResNet", RESNET, "ViT", do_resize=False)),
    "proportions": (
        "DPT's proportions",
        _classifier(
            "ResNet", RESNET, "DPT", size=_square(96), keep_aspect_ratio=True, ensure_multiple_of=32
        ),
    ),
    "bgr": ("MobileViT's BGR", _classifier("ResNet", RESNET, "MobileViT", **_CROPPED)),
}

CASES = [
    *(Case(f"timm-{name}", "timm", *rest, by_timm) for name, rest in _TIMM.items()),
    *(Case(f"picture-{name}", _HF, *rest, by_transformers) for name, rest in _CLASSIFIERS.items()),
    Case("dinov2", _HF, "vectors", of_transformers("Dinov2Model", VIT, "Bit", **_CROPPED), _pooled),
    Case("clip-image", _HF, "projected vectors", _clip, _by_image_tower, ("--tower", "image")),
    Case("clip-text", _HF, "projected vectors", _clip, by_text_tower, ("--tower", "text")),
    Case("clip-both", _HF, "no tower named", _clip, refusal="--tower text"),
    Case("siglip-image", _HF, "attention pooling", _siglip, _by_image_tower, ("--tower", "image")),
    Case(
        "siglip-text",
        _HF,
        "fixed padding",
        _siglip,
        partial(by_text_tower, padding="max_length"),
        ("--tower", "text"),
    ),
    Case("vit-base", _HF, "real", "google/vit-base-patch16-224", by_transformers),
    Case("resnet18", "timm", "real", "timm/resnet18.a1_in1k", by_timm),
]
