"""Finds or exports a published model's graph, and lets the tasks read its settings."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePosixPath

from onnx import ModelProto

from enginesmith.cli.exits import Exit, Failure, mistake
from enginesmith.cli.flags import BuildFlags
from enginesmith.cli.published import ExportFlags
from enginesmith.cli.published.checkpoint import gather_checkpoint
from enginesmith.cli.published.files import INSTALL_EXPORT, Files, can_export
from enginesmith.cli.published.library import GRAPH, Library
from enginesmith.cli.terminal import err, say
from enginesmith.core.errors import InvalidInput
from enginesmith.doctor.graph.file_kinds import check_kind
from enginesmith.doctor.graph.model_file import external_files, read_model
from enginesmith.doctor.refusal import Refusal
from enginesmith.tasks.published import Choice, PublishedModel, read_choices

_QUANTIZED = {
    *("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"),
    *("DynamicQuantizeMatMul", "MatMulBnb4", "MatMulNBits", "GatherBlockQuantized"),
}


@dataclass(frozen=True)
class _Reading:
    path: Path
    model: PublishedModel
    choices: list[Choice]
    is_quantized: bool


class SettingsReader:
    """Settles the graph of one folder or repository, and the flags that are not stated."""

    def __init__(self, files: Files, stated: BuildFlags, flags: ExportFlags, scratch: Path) -> None:
        self._files, self._flags, self._scratch = files, flags, scratch
        paths = {name: str(file) for name, file in stated.form_files().items()}
        self._stated = stated.form_fields() | paths

    def read(self, onnx: str) -> tuple[Path, list[Choice]]:
        """Prefers a published graph to an export, as long as it serves the whole model."""
        files, is_asked = self._files, self._flags.export or bool(self._flags.tower)
        if is_asked and onnx:
            raise mistake(
                "--onnx names a published graph, but --export and --tower make a new one."
            )
        if not is_asked and files.graphs:
            graph = files.graph(onnx)
            with files.usual_form(f"Upload {graph} itself, and state them as flags."):
                try:
                    return self._published(graph)
                except InvalidInput as error:
                    if onnx or error.code != "invalid_command" or not self._is_exportable:
                        raise
                    say(f"{graph} does not serve the whole model, so it is exported.", console=err)
        if not self._is_exportable:
            lack = "cannot be exported" if is_asked else "has no ONNX file"
            raise Failure(
                Exit.MISTAKE, f"{files.location} {lack}. {files.export()}", "no_onnx_file"
            )
        with files.usual_form("Save the model again with its library."):
            return self._exported()

    def _published(self, graph: str) -> tuple[Path, list[Choice]]:
        reading = self._read_graph(self._files, graph, self._stated)
        choices = [Choice("onnx", None, graph, self._files.location), *reading.choices]
        if "examples" in self._stated or not self._files.has_weights:
            return reading.path, choices
        if reading.is_quantized:
            reason = "a quantized graph departs from the weights"
        elif not can_export():
            reason = f"for its library's answers: {INSTALL_EXPORT}"
        else:
            try:
                return reading.path, [*choices, self._examples(reading)]
            except Failure as failure:  # The graph needs no library, so the upload goes on.
                reason = str(failure)
        return reading.path, [*choices, Choice("examples", None, "none", reason)]

    def _exported(self) -> tuple[Path, list[Choice]]:
        library = self._library
        task = {"task": library.task} if library.task and "task" not in self._stated else {}
        files = self._files.overlaid_by(library.export())
        reading = self._read_graph(files, GRAPH, task | self._stated)
        choices = [Choice("onnx", None, "exported", library.name)]
        choices += [Choice.of("task", library.task, library.name)] * bool(task) + reading.choices
        if "examples" not in self._stated:
            choices.append(self._examples(replace(reading, choices=choices)))
        return reading.path, choices

    def _examples(self, reading: _Reading) -> Choice:
        chosen = {one.option: one.value for one in reading.choices if isinstance(one.value, str)}
        return self._library.examples(reading.model, chosen | self._stated)

    def _read_graph(self, files: Files, graph: str, stated: dict[str, str]) -> _Reading:
        path = files.fetch(graph)
        try:
            check_kind(path)
            proto = read_model(path, ModelProto)
            weights = [str(PurePosixPath(graph).parent / name) for name in external_files(proto)]
        except Refusal as refused:
            raise mistake(f"{graph}: {refused}") from None
        for weight in set(weights) & set(files.paths):
            files.fetch(weight)
        model = PublishedModel(files, graph, proto, stated, self._scratch)
        is_quantized = any(node.op_type in _QUANTIZED for node in proto.graph.node)
        return _Reading(path, model, read_choices(model), is_quantized)

    @property
    def _is_exportable(self) -> bool:
        return self._files.has_weights and can_export()

    @cached_property
    def _library(self) -> Library:
        task = self._stated.get("task", "").strip().lower()
        checkpoint = gather_checkpoint(self._files, self._flags, task, self._scratch / "checkpoint")
        return Library(checkpoint, self._files.location, self._files.identity)
