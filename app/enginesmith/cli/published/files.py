"""The files of a folder, or of a repository on the Hub. Only those that are read are downloaded."""

import json
import logging
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from enginesmith.cli.exits import Exit, Failure, mistake
from enginesmith.cli.flags import read_text
from enginesmith.cli.terminal import err
from enginesmith.core.errors import InvalidInput
from enginesmith.tasks.published import architecture
from enginesmith.tasks.text.published import SURE_LENGTH

# Beside them there often lie quantized and optimized variants.
_USUAL_GRAPHS = ("model.onnx", "onnx/model.onnx")


@dataclass(frozen=True)
class Files:
    # As Hugging Face's tools take it: a path, or a repository's id.
    location: str
    name: str
    paths: list[str]
    fetch: Callable[[str], Path]

    def graph(self, stated: str) -> str:
        graphs = [path for path in self.paths if path.lower().endswith(".onnx")]
        if not graphs:
            raise Failure(
                Exit.MISTAKE, f"{self.location} has no ONNX file. {self.export()}", "no_onnx_file"
            )
        path = PurePosixPath(stated)  # A file, the end of its path, or a folder.
        within = [graph for graph in graphs if PurePosixPath(graph).is_relative_to(path)]
        usual = [graph for name in _USUAL_GRAPHS if (graph := str(path / name)) in graphs]
        found = usual[:1] or within or [graph for graph in graphs if graph.endswith(f"/{path}")]
        if len(found) != 1:
            raise mistake(f"Choose one of its ONNX files with --onnx: {', '.join(graphs[:40])}")
        return found[0]

    def export(self) -> str:
        folder = shlex.quote(f"{self.name}-onnx")
        packages, options, flags = self._export_arguments()
        steps = (
            f"pip install 'optimum-onnx[onnxruntime]' {packages}",
            f"optimum-cli export onnx --model {shlex.quote(self.location)} {options}",
            f"enginesmith upload {folder} {flags}",
        )
        install, export, upload = (step.rstrip() for step in steps)
        return f"Export it, and upload the result: {install} && {export} {folder} && {upload}"

    def _export_arguments(self) -> tuple[str, str, str]:
        """For pip, Optimum and `upload`. Optimum guesses no task for a folder or a reranker."""
        with self.usual_form("Export it to ONNX, and upload that file."):
            config = self.document(self.beside(_USUAL_GRAPHS[0], "config.json"))
            kind = architecture(config)
            if kind.endswith("ForSequenceClassification"):
                return "", "--task text-classification --library-name transformers", ""
            if "modules.json" in self.paths:
                return "sentence-transformers", "--task feature-extraction", self._lost_settings()
            # Without Pillow, Optimum leaves out the picture settings and does not say so.
            if kind.endswith("ForObjectDetection"):
                return "pillow timm", "--task object-detection", ""
            if "pretrained_cfg" in config:
                return "pillow timm", "--task image-classification", ""
            if "ForImageClassification" in kind:
                return "pillow", "--task image-classification", ""
            return "pillow" * ("preprocessor_config.json" in self.paths), "", ""

    def _lost_settings(self) -> str:
        """As flags, those of sentence-transformers, whose files an export leaves behind."""
        modules = self.document("modules.json")
        is_normalized = any(module["type"].endswith(".Normalize") for module in modules)
        path = self.beside(_USUAL_GRAPHS[0], "sentence_bert_config.json")
        length = self.document(path).get("max_seq_length")
        flags = [] if is_normalized else ["--normalize false"]
        if length and length < SURE_LENGTH:
            flags.append(f"--max-length {int(length)}")
        return " ".join(flags)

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
        """In the graph's own folder, or in the nearest one above it."""
        paths = (str(folder / name) for folder in PurePosixPath(graph).parents)
        return next((path for path in paths if path in self.paths), None)

    def document(self, path: str | None) -> Any:
        try:
            return json.loads(read_text(self.fetch(path))) if path else {}
        except (ValueError, RecursionError) as error:
            raise mistake(f"{path} of {self.location} is not JSON ({error}).") from None


def in_folder(folder: Path) -> Files:
    # No published layout is deeper, and a folder named by mistake may be vast.
    found = (path for pattern in ("*", "*/*", "*/*/*") for path in folder.glob(pattern))
    paths = [path.relative_to(folder).as_posix() for path in found if path.is_file()]
    visible = sorted(path for path in paths if not path.startswith("."))
    return Files(str(folder), folder.resolve().name, visible, folder.joinpath)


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
    return Files(repository, repository.rpartition("/")[2], paths, fetch)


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
