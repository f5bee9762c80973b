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
        if stated:
            path = str(PurePosixPath(stated))
            found = [path] if path in graphs else [g for g in graphs if g.endswith(f"/{path}")]
        else:
            found = [path for path in _USUAL_GRAPHS if path in graphs][:1] or graphs
        if len(found) != 1:
            raise mistake(f"Choose one of its ONNX files with --onnx: {', '.join(graphs[:40])}")
        return found[0]

    def export(self) -> str:
        folder = shlex.quote(f"{self.name}-onnx")
        extra = " sentence-transformers" * ("modules.json" in self.paths)
        return (
            f"Export it, and upload the result: pip install 'optimum-onnx[onnxruntime]'{extra} && "
            f"optimum-cli export onnx --model {shlex.quote(self.location)} {folder} && "
            f"enginesmith upload {folder}"
        )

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
        raise mistake(f"'{reference}' is no repository's name. Write hf:OWNER/NAME.") from None
    except errors.GatedRepoError:
        message = f"{reference} is gated. Accept its terms on the Hub, and set HF_TOKEN."
        raise Failure(Exit.NOT_ALLOWED, message, "repository_gated") from None
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        message = f"The Hub has no {reference}. Check the name. If it is private, set HF_TOKEN."
        raise Failure(Exit.NOT_FOUND, message, "unknown_repository") from None
    except Exception as error:  # Its HTTP library, and so its errors, differ between releases.
        message = f"{reference} could not be downloaded: {error}"
        raise Failure(Exit.UNAVAILABLE, message, "download_failed") from None
