"""Exports five public models with both PyTorch exporters, with a free and with a fixed batch.

Needs torch, transformers and onnxscript, and nothing of enginesmith:

    python benchmarks/sweeps/export_models.py FOLDER [MODEL ...]
"""

import re
import sys
from pathlib import Path

import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

OPSETS = {"torchscript": 17, "dynamo": 18}
TIMM_NAMES = [
    (r"^conv1", "embedder.embedder.convolution"),
    (r"^bn1", "embedder.embedder.normalization"),
    (r"^layer(\d)", lambda match: f"encoder.stages.{int(match[1]) - 1}.layers"),
    (r"conv(\d)", lambda match: f"layer.{int(match[1]) - 1}.convolution"),
    (r"bn(\d)", lambda match: f"layer.{int(match[1]) - 1}.normalization"),
    (r"downsample\.0", "shortcut.convolution"),
    (r"downsample\.1", "shortcut.normalization"),
]


class Outputs(torch.nn.Module):
    """Takes tensors by position, and returns the named fields of the model's reply."""

    def __init__(self, model, inputs, outputs):
        super().__init__()
        self.model, self.inputs, self.outputs = model, inputs, outputs

    def forward(self, *tensors):
        reply = self.model(**dict(zip(self.inputs, tensors, strict=True)))
        return tuple(reply[name] for name in self.outputs)


def images(side):
    return lambda batch: {"pixel_values": torch.randn(batch, 3, side, side)}


def tokens(batch):
    ids = torch.randint(1000, 20000, (batch, 32))
    mask = torch.ones_like(ids)
    mask[0, 24:] = 0
    return {"input_ids": ids, "attention_mask": mask}


def spectra(batch):
    return {"input_features": torch.randn(batch, 80, 3000)}


def classifier(name):
    return transformers.AutoModelForImageClassification.from_pretrained(name)


def detr():
    """The checkpoint's backbone is timm's ResNet, which needs torchvision. This one does not."""
    name = "facebook/detr-resnet-50"
    config = transformers.DetrConfig.from_pretrained(name)
    config.backbone_config = transformers.ResNetConfig(out_features=["stage4"])
    model = transformers.DetrForObjectDetection.from_pretrained(name, config=config)
    backbone = next(part for part in model.modules() if hasattr(part, "embedder"))
    weights = {}
    for key, tensor in load_file(hf_hub_download(name, "model.safetensors")).items():
        if "conv_encoder.model." in key and "num_batches" not in key:
            key = key.split("conv_encoder.model.")[1]
            for pattern, spelling in TIMM_NAMES:
                key = re.sub(pattern, spelling, key)
            weights[key] = tensor
    backbone.load_state_dict(weights)
    return model


MODELS = {
    "resnet50": (lambda: classifier("microsoft/resnet-50"), images(224), ["logits"]),
    "distilbert": (
        lambda: transformers.AutoModel.from_pretrained("distilbert/distilbert-base-uncased"),
        tokens,
        ["last_hidden_state"],
    ),
    "vit": (lambda: classifier("google/vit-base-patch16-224"), images(224), ["logits"]),
    "whisper": (
        lambda: transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder,
        spectra,
        ["last_hidden_state"],
    ),
    "detr": (detr, images(320), ["logits", "pred_boxes"]),
}


def export(model, inputs, outputs, exporter, free, path):
    axes = {
        name: {0: "batch", 1: "sequence"} if tensor.ndim == 2 else {0: "batch"}
        for name, tensor in inputs.items()
    }
    if not free:
        shapes = {}
    elif exporter == "dynamo":
        shapes = {"dynamic_shapes": (tuple(axes.values()),)}
    else:
        shapes = {"dynamic_axes": axes | {name: {0: "batch"} for name in outputs}}
    torch.onnx.export(
        Outputs(model, list(inputs), outputs).eval(),
        tuple(inputs.values()),
        path,
        input_names=list(inputs),
        output_names=outputs,
        opset_version=OPSETS[exporter],
        dynamo=exporter == "dynamo",
        external_data=False,
        **shapes,
    )


def main():
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    for name in sys.argv[2:] or MODELS:
        load, make_inputs, outputs = MODELS[name]
        model = load().eval()
        for exporter in OPSETS:
            for form, batch in (("free", 2), ("batch1", 1), ("batch2", 2)):
                path = folder / f"{name}-{exporter}-{form}.onnx"
                if path.exists():
                    continue
                try:
                    export(model, make_inputs(batch), outputs, exporter, form == "free", path)
                except Exception as error:
                    print(f"{path.name}: PyTorch could not export it: {str(error)[:300]}")
                else:
                    print(f"{path.name}: exported", flush=True)


if __name__ == "__main__":
    main()
