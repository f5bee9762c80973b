"""Lists the image processors of transformers that are served, with what each does by default."""

from typing import Any

Settings = dict[str, Any]

_OWN_SETTINGS = "State how to prepare pictures with --image, or use --task none and send tensors."


class UnknownSetting(Exception):
    """A file asks for what the service does not do. The message follows the file's name."""

    def __init__(self, problem: str, fix: str = _OWN_SETTINGS) -> None:
        super().__init__(f"{problem} {fix}")


IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_OPENAI = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_BICUBIC = {"resample": 3}
# A size of one number is then the shorter side's, and not a square's.
_BY_SHORT_SIDE = {"default_to_square": False}
_CROPPED = {"size": 224, "do_center_crop": True, "crop_size": 224} | _BY_SHORT_SIDE
_CLIP = _CROPPED | _BICUBIC | _OPENAI
_DETR = {"size": 800, "max_size": 1333, "do_pad": True} | _BY_SHORT_SIDE | IMAGENET
_MOBILENET = _CROPPED | _HALVES | {"size": 256}

# Every processor reads these.
COMMON: Settings = {
    "do_resize": True,
    "size": None,
    "default_to_square": True,
    "resample": 2,
    "do_center_crop": False,
    "crop_size": None,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": None,
    "image_std": None,
    "do_pad": False,
    "pad_size": None,
}
# By the start of the class's name. A processor passes over a setting that it has no default for.
PROCESSORS: dict[str, Settings] = {
    **dict.fromkeys(("Bit", "ChineseCLIP"), _CLIP),
    **dict.fromkeys(("ConditionalDetr", "DeformableDetr", "Detr", "RfDetr", "Yolos"), _DETR),
    **dict.fromkeys(("MobileNetV1", "MobileNetV2"), _MOBILENET),
    "Beit": {"size": 224, "crop_size": 224} | _BICUBIC | _HALVES,
    "Blip": {"size": 384} | _BICUBIC | _OPENAI,
    "CLIP": _CLIP | {"use_square_size": False},
    "ConvNext": {"size": 384, "crop_pct": 0.875} | _BY_SHORT_SIDE | _BICUBIC | _HALVES,
    "DeiT": {"size": 256, "do_center_crop": True, "crop_size": 224} | _BICUBIC | _HALVES,
    "DINOv3ViT": {"size": 224} | IMAGENET,
    "DPT": {"size": 384, "keep_aspect_ratio": False, "ensure_multiple_of": 1, "size_divisor": None}
    | _BICUBIC
    | _HALVES,
    "EfficientNet": {"size": 346, "crop_size": 289, "rescale_offset": False, "include_top": True}
    | _BICUBIC
    | _HALVES,
    "GLPN": {"size_divisor": 32, "do_normalize": False},
    "Levit": _CROPPED | _BICUBIC | IMAGENET,
    "MobileViT": _CROPPED | _BICUBIC | {"crop_size": 256, "do_flip_channel_order": True},
    "OwlViT": {"size": 768, "crop_size": 768} | _BICUBIC | _OPENAI,
    "PoolFormer": _CROPPED | _BICUBIC | IMAGENET | {"crop_pct": 0.9},
    "Pvt": {"size": 224} | _BICUBIC | IMAGENET,
    "RTDetr": {"size": [640, 640], "do_normalize": False} | _BY_SHORT_SIDE | IMAGENET,
    "Segformer": {"size": 512} | IMAGENET,
    "Siglip": {"size": [224, 224]} | _BY_SHORT_SIDE | _BICUBIC | _HALVES,
    "ViT": {"size": 224} | _HALVES,
}
# Older files name no processor, which then follows from the model's type.
_MODEL_TYPES = {
    "Beit": ("data2vec-vision",),
    "Bit": ("dinov2", "focalnet", "hiera"),
    "ConvNext": ("convnextv2", "cvt", "regnet", "resnet"),
    "Detr": ("table-transformer",),
    "DPT": ("depth_anything",),
    "MobileViT": ("mobilevitv2",),
    "Segformer": ("upernet",),
    "ViT": ("dinat", "ijepa", "swiftformer", "swin", "swinv2", "vit_mae", "vit_msn"),
}


def processor_of(config: Settings, model_type: str | None) -> str | None:
    """Returns the key in `PROCESSORS`, or None if no file names a processor or a model."""
    named = config.get("image_processor_type") or config.get("feature_extractor_type")
    if "AutoImageProcessor" in (config.get("auto_map") or ()):
        raise UnknownSetting("names an image processor in the repository's own code.")
    if named:
        name = named.partition("ImageProcessor")[0].removesuffix("FeatureExtractor")
        if name not in PROCESSORS:
            raise UnknownSetting(f"names {named}, whose steps the service does not know.")
        return str(name)
    for name in PROCESSORS if model_type else ():
        is_its_own = name.lower() == str(model_type).replace("_", "")
        if is_its_own or model_type in _MODEL_TYPES.get(name, ()):
            return name
    if model_type:
        raise UnknownSetting(f"has no image_processor_type, and {model_type} implies none.")
    return None
