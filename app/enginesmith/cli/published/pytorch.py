"""Runs PyTorch quietly, and writes a graph as ONNX. It needs the extra `export`."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from enginesmith.tasks.exporting import Graph, Tensor

# Every supported TensorRT reads it, and it has LayerNormalization.
_OPSET = 18


class _Whole(torch.nn.Module):  # type: ignore[misc]
    """Takes a graph's inputs by position, as the exporter gives them."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.model, self.run, self.names = graph.module, graph.run, list(graph.inputs)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.run(dict(zip(self.names, tensors, strict=True))))


@contextmanager
def quiet_inference() -> Iterator[None]:
    """Turns gradients off, and hides the libraries' own bars, warnings and dumps of graphs."""
    logging.disable()
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
            torch.no_grad(),
        ):
            yield
    finally:
        logging.disable(logging.NOTSET)


def write_onnx(graph: Graph, path: Path) -> None:
    """Writes the same bytes for the same model. Weights beyond 2 GB go to a file beside it."""
    program = torch.onnx.export(
        _Whole(graph).eval(),
        tuple(graph.inputs.values()),
        input_names=list(graph.inputs),
        output_names=list(graph.outputs),
        dynamic_shapes=(tuple(graph.axes for _ in graph.inputs),),
        opset_version=_OPSET,
        verbose=False,
    )
    # The exporter notes stack traces, with this machine's paths.
    ClearMetadataAndDocStringPass()(program.model)
    program.save(path)
