"""Has a model's own library export it and answer examples, and keeps both for the next command."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

from enginesmith import __version__
from enginesmith.cli.exits import Exit, Failure
from enginesmith.cli.published.checkpoint import fingerprint
from enginesmith.cli.terminal import err, say
from enginesmith.core.errors import InvalidInput
from enginesmith.tasks.exporting import Checkpoint, LibraryModel, load_in_library
from enginesmith.tasks.published import Choice, PublishedModel

GRAPH = "model.onnx"
# What a library tells of its model, so that a later command need not load it.
_ABOUT = "about.json"


class Library:
    """Imports PyTorch only for what the cache lacks."""

    def __init__(self, checkpoint: Checkpoint, source: str, identity: str) -> None:
        self._checkpoint, self._source = checkpoint, source
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        of_source = _key(identity, checkpoint.task, checkpoint.tower)
        state = _key(fingerprint(checkpoint), __version__)
        self._folder = cache / "enginesmith" / "exports" / of_source / state
        # A folder that is trained and uploaded every night must not fill the disk.
        for outdated in set(self._folder.parent.glob("*")) - {self._folder}:
            shutil.rmtree(outdated, ignore_errors=True)
        self._folder.mkdir(parents=True, exist_ok=True)

    @cached_property
    def name(self) -> str:
        return str(self._about["library"])

    @cached_property
    def task(self) -> str:
        return str(self._about["task"])

    def export(self) -> Path:
        """Returns a folder with the graph, and with the settings as the library reads them."""
        if not (folder := self._folder / "export").exists():
            model = self._model
            with self._step("Exporting it to ONNX"), self._writing(folder) as draft:
                from enginesmith.cli.published.pytorch import write_onnx

                draft.mkdir()
                model.save_settings(draft)
                write_onnx(model.graph(), draft / GRAPH)
        return folder

    def examples(self, published: PublishedModel, options: Mapping[str, str]) -> Choice:
        """Gives the library's answers as the option `examples`, unless a flag asks for others."""
        if options.get("task", "").strip().lower() != self.task:
            return Choice("examples", None, "none", f"{self.name} knows it for another task")
        if overriding := sorted(published.stated.keys() & self._about["overridden_by"]):
            flag = f"--{overriding[0].replace('_', '-')}"
            return Choice("examples", None, "none", f"{flag} departs from {self.name}")
        key = _key(options, published.inputs, sorted(published.outputs), sorted(published.stated))
        if not (path := self._folder / f"examples-{key}.json").exists():
            model = self._model
            with self._step(f"Asking {self.name} for its answers"), self._writing(path) as draft:
                examples = list(model.examples(published, options))
                draft.write_text(json.dumps(examples, allow_nan=False))
        return Choice("examples", path, "varied requests, with their answers", self.name)

    @cached_property
    def _about(self) -> dict[str, str | list[str]]:
        if not (path := self._folder / _ABOUT).exists():
            about = {key: getattr(self._model, key) for key in ("library", "task", "overridden_by")}
            with self._writing(path) as draft:
                draft.write_text(json.dumps(about))
        return dict(json.loads(path.read_text()))

    @cached_property
    def _model(self) -> LibraryModel:
        with self._step("Loading the model in PyTorch"):
            return load_in_library(self._checkpoint)

    @contextmanager
    def _step(self, title: str) -> Iterator[None]:
        """Shows what is going on, and makes one line of whatever a library raises."""
        say(f"{title}...", console=err)
        try:
            from enginesmith.cli.published.pytorch import quiet_inference

            with quiet_inference():
                yield
        except InvalidInput as error:
            raise Failure(Exit.FAILED, f"{self._source}: {error}", error.code) from None
        except Exception as error:
            cause = error.__cause__ or error  # The exporter's own text is a page of general advice.
            first = " ".join(str(cause).strip().partition("\n\n")[0].split())[:400]
            message = (
                f"{self._source}: {title} failed with {type(cause).__name__}: {first.rstrip('.')}. "
                "Try a newer release of its library, or export it yourself and upload that folder."
            )
            raise Failure(Exit.FAILED, message, "export_failed") from None

    @contextmanager
    def _writing(self, path: Path) -> Iterator[Path]:
        """Gives a draft that becomes `path` only once it is whole."""
        with tempfile.TemporaryDirectory(dir=self._folder) as folder:
            yield (draft := Path(folder, path.name))
            with suppress(OSError):  # Another command has made the same folder meanwhile.
                draft.rename(path)


def _key(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]
