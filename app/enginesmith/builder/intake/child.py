"""Parses one upload, under a cap on memory, and sends the verdict."""

import importlib.util
import runpy
from pathlib import Path
from typing import Any

from enginesmith.builder.intake.check import UploadedFiles, Verdict, unreadable
from enginesmith.core.errors import InvalidInput
from enginesmith.core.findings import Finding
from enginesmith.doctor.graph.graph_difference import first_difference
from enginesmith.doctor.graph.model_file import external_files, match_files, read_model
from enginesmith.doctor.refusal import Refusal, refusal
from enginesmith.system.children import Parent
from enginesmith.system.memory_cap import cap_memory

_BASE_BYTES = 2**30
# Integers stored one byte each take eight once parsed.
_BYTES_PER_FILE_BYTE = 10


def examine(upload: UploadedFiles) -> dict[str, str]:
    locations = _examine_graph(upload.model, upload) if upload.model else {}
    if upload.sample:
        from enginesmith.doctor.graph.sample_file import check_sample

        check_sample(upload.sample)
    if upload.tokenizer:
        from enginesmith.tasks.text.build.tokenizer_file import read_tokenizer

        read_tokenizer(upload.tokenizer)
    if upload.examples:
        from enginesmith.examples.file import check_examples

        try:
            check_examples(upload.examples)
        except InvalidInput as error:
            raise Refusal(Finding("error", error.code, error.message)) from None
    return locations


def _examine_graph(path: Path, upload: UploadedFiles) -> dict[str, str]:
    model_type = _model_type()
    model = read_model(path, model_type)
    locations = match_files(external_files(model), upload.data)
    if upload.same_graph_as and (
        difference := first_difference(read_model(upload.same_graph_as, model_type), model)
    ):
        raise refusal(
            "graph_differs",
            f"A refit may change only the values of weights, but {difference}.",
            "Export it exactly as before, or upload it to POST /models as a new version.",
        )
    return locations


def _model_type() -> Any:
    """Loads ONNX's message class alone, which is several times faster than its package."""
    package = importlib.util.find_spec("onnx")
    assert package is not None
    return runpy.run_path(str(Path(str(package.origin)).with_name("onnx_ml_pb2.py")))["ModelProto"]


def main() -> None:
    parent = Parent(UploadedFiles)
    upload: UploadedFiles = parent.task
    parsed = (upload.model, upload.same_graph_as, upload.tokenizer, upload.examples)
    size = sum(path.stat().st_size for path in parsed if path)
    cap_memory(_BASE_BYTES + _BYTES_PER_FILE_BYTE * size)
    try:
        verdict = Verdict(examine(upload))
    except Refusal as refused:
        verdict = Verdict(errors=refused.findings)
    except MemoryError:
        verdict = Verdict(errors=unreadable("ran out of memory").findings)
    parent.send(verdict)
