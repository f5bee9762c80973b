"""The files of a folder, or of a repository on the Hub. Only those that are read are downloaded."""

import json
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import Any

from enginesmith.cli.exits import Exit, Failure, mistake
from enginesmith.cli.flags import read_text
from enginesmith.cli.terminal import err
from enginesmith.core.errors import InvalidInput

INSTALL_EXPORT = "pip install 'enginesmith[export]'"
SAFE_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors")
PICKLED_WEIGHTS = re.compile(r"pytorch_model(-\d+-of-\d+)?\.bin")

_EXPORT_MODULES = ("torch", "transformers", "sentence_transformers", "timm")
# Beside them there often lie quantized and optimized variants.
_USUAL_GRAPHS = ("model.onnx", "onnx/model.onnx")


@dataclass(frozen=True)
class Files:
    # As Hugging Face's tools take it: a path, or a repository's id.
    location: str
    name: str
    paths: list[str]
    fetch: Callable[[str], Path]
    # The same for the same folder or revision, from wherever it is named.
    identity: str

    @property
    def graphs(self) -> list[str]:
        return [path for path in self.paths if path.lower().endswith(".onnx")]

    def graph(self, stated: str) -> str:
        graphs = self.graphs
        path = PurePosixPath(stated)  # A file, the end of its path, or a folder.
        within = [graph for graph in graphs if PurePosixPath(graph).is_relative_to(path)]
        usual = [graph for name in _USUAL_GRAPHS if (graph := str(path / name)) in graphs]
        found = usual[:1] or within or [graph for graph in graphs if graph.endswith(f"/{path}")]
        if len(found) != 1:
            raise mistake(f"Choose one of its ONNX files with --onnx: {', '.join(graphs[:40])}")
        return found[0]

    @property
    def has_weights(self) -> bool:
        """Tells whether a library saved its model here."""
        names = (PurePosixPath(path).name for path in self.paths)
        has_any = any(SAFE_WEIGHTS.fullmatch(n) or PICKLED_WEIGHTS.fullmatch(n) for n in names)
        return has_any and bool({"config.json", "modules.json"} & set(self.paths))

    def export(self) -> str:
        """Says how to get a graph of the whole model."""
        if not self.has_weights:
            return (
                "Name a folder or repository with the model's config.json and model.safetensors, "
                "and it is exported."
            )
        if can_export():
            return "Add --export in place of --onnx, to export it from its weights."
        return f"With the extra 'export', this command exports its weights: {INSTALL_EXPORT}"

    def overlaid_by(self, folder: Path) -> "Files":
        """Adds a folder's files, which win over those of the same name."""
        added = in_folder(folder).paths

        def fetch(path: str) -> Path:
            return folder / path if path in added else self.fetch(path)

        return replace(self, paths=sorted({*self.paths, *added}), fetch=fetch)

    @contextmanager
    def usual_form(self, fix: str) -> Iterator[None]:
        """Makes a mistake of whatever goes wrong in code that reads the settings."""
        try:
            yield
        except InvalidInput as error:
            raise mistake(error.message) from None
        except (AttributeError, LookupError, TypeError, ValueError, ArithmeticError) as error:
            problem = f"The settings in {self.location} have an unusual form ({error!r})."
            raise mistake(f"{problem} {fix}") from None

    def beside(self, graph: str, name: str) -> str | None:
        """Finds a file in the graph's own folder, or in the nearest one above it."""
        paths = (str(folder / name) for folder in PurePosixPath(graph).parents)
        return next((path for path in paths if path in self.paths), None)

    def document(self, path: str | None) -> Any:
        try:
            return json.loads(read_text(self.fetch(path))) if path else {}
        except (ValueError, RecursionError) as error:
            raise mistake(f"{path} of {self.location} is not JSON ({error}).") from None


def can_export() -> bool:
    """Tells whether the extra `export` is installed."""
    return all(map(find_spec, _EXPORT_MODULES))


def in_folder(folder: Path) -> Files:
    # No published layout is deeper, and a folder named by mistake may be vast.
    found = (path for pattern in ("*", "*/*", "*/*/*") for path in folder.glob(pattern))
    paths = [path.relative_to(folder).as_posix() for path in found if path.is_file()]
    visible = sorted(path for path in paths if not path.startswith("."))
    return Files(
        str(folder), folder.resolve().name, visible, folder.joinpath, str(folder.resolve())
    )


def on_hub(reference: str) -> Files:
    import huggingface_hub as hub
    from huggingface_hub.utils.tqdm import disable_progress_bars

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    if not err.is_terminal:
        disable_progress_bars()
    repository, _, revision = reference.partition("@")
    with _explained(reference):
        listing = hub.model_info(repository, revision=revision or None)

    def fetch(path: str) -> Path:
        with _explained(reference):  # By commit, so that a push meanwhile cannot mix the files.
            return Path(str(hub.hf_hub_download(repository, path, revision=listing.sha)))

    paths = sorted(file.rfilename for file in listing.siblings or ())
    return Files(repository, repository.rpartition("/")[2], paths, fetch, reference)


@contextmanager
def _explained(reference: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.HFValidationError:
        fix = "Write hf:OWNER/NAME, and choose a file in it with --onnx."
        raise mistake(f"'{reference}' is no repository's name. {fix}") from None
    except errors.GatedRepoError:
        message = f"{reference} is gated. Accept its terms on the Hub, and set HF_TOKEN."
        raise Failure(Exit.NOT_ALLOWED, message, "repository_gated") from None
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        message = f"The Hub has no {reference}. Check the name. If it is private, set HF_TOKEN."
        raise Failure(Exit.NOT_FOUND, message, "unknown_repository") from None
    except Exception as error:  # Its HTTP library, and so its errors, differ between releases.
        message = f"{reference} could not be downloaded: {error}"
        raise Failure(Exit.UNAVAILABLE, message, "download_failed") from None
