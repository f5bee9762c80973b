"""Where files come from, and how PyTorch models become ONNX."""

import subprocess
import sys
import tempfile
import zipfile
from functools import cache
from pathlib import Path

import numpy as np
import onnxruntime
import torch

_downloads = tempfile.TemporaryDirectory(prefix="enginesmith-wheels-")


@cache
def wheel(requirement):
    """A package's files, without installing it or its dependencies."""
    folder = tempfile.mkdtemp(dir=_downloads.name)
    download = ["download", "--quiet", "--no-deps", "--only-binary=:all:", "--dest", folder]
    subprocess.run([sys.executable, "-m", "pip", *download, requirement], check=True)
    return zipfile.ZipFile(next(Path(folder).iterdir()))


def session(model):
    return onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])


class Call(torch.nn.Module):
    """`function(model, *tensors)`, for models that take or give more than plain tensors."""

    def __init__(self, model, function):
        super().__init__()
        self.model, self.function = model, function

    def forward(self, *tensors):
        return self.function(self.model, *tensors)


def trace(module, path, example, axes, outputs, **options):
    """With the TorchScript exporter, which made most published files."""
    torch.onnx.export(
        module.eval(),
        tuple(map(torch.from_numpy, example.values())),
        path,
        input_names=list(example),
        output_names=outputs,
        dynamic_axes=axes,
        opset_version=17,
        dynamo=False,
        **options,
    )


def export(module, path, example, axes, outputs):
    """With today's default exporter. `module` is a `Call`."""
    torch.onnx.export(
        module.eval(),
        tuple(map(torch.from_numpy, example.values())),
        path,
        input_names=list(example),
        output_names=outputs,
        dynamic_shapes=(tuple(axes[name] for name in example),),
        external_data=False,
        verbose=False,
    )


def confirmed(module, path, requests):
    """The requests, once the file answers each as PyTorch does. A trace may freeze a size."""
    exported = session(path)
    for request in requests:
        with torch.no_grad():
            right = module(*map(torch.from_numpy, request.values()))
        right = (right[0] if isinstance(right, tuple) else right).numpy()
        answer = exported.run(None, request)[0]
        np.testing.assert_allclose(answer, right, atol=0.002 * np.abs(right).max())
    return requests
