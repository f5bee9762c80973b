"""Real architectures with seeded random weights, exported by PyTorch. Needs no network.

python -m benchmarks.exports NAME...
"""

import fcntl
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

FOLDER = Path(tempfile.gettempdir(), "enginesmith-exports")
VOCABULARY = 30522


def exported(name):
    """ "resnet50", "efficientnet" with a free picture size, or "encoder".

    That is a BERT of MiniLM's size, with `hidden` and `pooled` outputs.
    """
    FOLDER.mkdir(exist_ok=True)
    path = FOLDER / f"{name}.onnx"
    with (FOLDER / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            root = Path(__file__).parents[1]
            subprocess.run([sys.executable, "-m", "benchmarks.exports", name], check=True, cwd=root)
    return path


def _resnet50():
    import torch
    import torchvision

    axes = {"input": {0: "batch"}, "logits": {0: "batch"}}
    return torchvision.models.resnet50(), {"input": torch.zeros(2, 3, 224, 224)}, axes


def _efficientnet():
    import torch
    import torchvision

    model = torchvision.models.efficientnet_b0()
    # Without one training pass for its batch norms, the outputs vanish and hide every error.
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    coarse = torch.randn(8, 3, 14, 14) + torch.randn(8, 3, 1, 1)
    pictures = torch.nn.functional.interpolate(coarse, size=224) + torch.randn(8, 3, 224, 224) / 2
    with torch.no_grad():
        model.train()(pictures)
    axes = {"input": {0: "batch", 2: "height", 3: "width"}, "logits": {0: "batch"}}
    return model, {"input": pictures[:2]}, axes


def _encoder():
    import torch
    import transformers

    class Encoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            config = transformers.BertConfig(
                hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
            )
            self.bert = transformers.BertModel(config, add_pooling_layer=False)

        def forward(self, input_ids, attention_mask):
            hidden = self.bert(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
            weights = attention_mask.unsqueeze(-1).to(hidden.dtype)
            return hidden, (hidden * weights).sum(1) / weights.sum(1).clamp(min=1)

    mask = torch.ones(2, 8, dtype=torch.long)
    mask[1, 5:] = 0  # With a full mask, the trace would leave masking out.
    inputs = {"input_ids": torch.ones_like(mask), "attention_mask": mask}
    axes = {name: {0: "batch", 1: "length"} for name in (*inputs, "hidden")}
    return Encoder(), inputs, axes | {"pooled": {0: "batch"}}


def _export(name):
    import torch

    torch.manual_seed(0)
    makers = {"resnet50": _resnet50, "efficientnet": _efficientnet, "encoder": _encoder}
    model, inputs, axes = makers[name]()
    partial = FOLDER / f"{name}.part"
    torch.onnx.export(
        model.eval(),
        tuple(inputs.values()),
        partial,
        input_names=list(inputs),
        output_names=[tensor for tensor in axes if tensor not in inputs],
        dynamic_axes=axes,
        opset_version=17,
        dynamo=False,
    )
    partial.rename(FOLDER / f"{name}.onnx")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    FOLDER.mkdir(exist_ok=True)
    for argument in sys.argv[1:]:
        _export(argument)
