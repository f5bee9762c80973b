"""Fetches a published model's graph and weights, and lets the tasks read its settings."""

from pathlib import Path, PurePosixPath

from onnx import ModelProto

from enginesmith.cli.exits import mistake
from enginesmith.cli.flags import BuildFlags
from enginesmith.cli.published.files import Files
from enginesmith.doctor.graph.file_kinds import check_kind
from enginesmith.doctor.graph.model_file import external_files, read_model
from enginesmith.doctor.refusal import Refusal
from enginesmith.tasks.published import Choice, PublishedModel, read_choices


def read_settings(
    files: Files, onnx: str, stated: BuildFlags, folder: Path
) -> tuple[Path, list[Choice]]:
    """Returns the graph's file, and choices for the flags that are not `stated`."""
    graph = files.graph(onnx)
    path = files.fetch(graph)
    try:
        check_kind(path)
        model = read_model(path, ModelProto)
        weights = [str(PurePosixPath(graph).parent / name) for name in external_files(model)]
    except Refusal as refused:
        raise mistake(f"{graph}: {refused}") from None
    for weight in set(weights) & set(files.paths):
        files.fetch(weight)
    given = stated.form_fields() | {name: str(file) for name, file in stated.form_files().items()}
    with files.usual_form(f"Upload {path} itself, and state them as flags."):
        chosen = read_choices(PublishedModel(files, graph, model, given, folder))
    return path, [Choice("onnx", None, graph, files.location), *chosen]
