"""Picks the files that a library may load: no code and no pickle, unless the user allows them."""

import hashlib
from pathlib import Path, PurePosixPath

from enginesmith.cli.exits import Exit, Failure, mistake
from enginesmith.cli.published import ExportFlags
from enginesmith.cli.published.files import PICKLED_WEIGHTS, SAFE_WEIGHTS, Files
from enginesmith.doctor.graph.file_kinds import is_lfs_pointer
from enginesmith.tasks.exporting import TOWERS, Checkpoint

# Settings, vocabularies and templates.
_DATA = (".json", ".txt", ".model", ".tiktoken", ".codes", ".jinja")


def gather_checkpoint(files: Files, flags: ExportFlags, task: str, folder: Path) -> Checkpoint:
    """Links the files into `folder`. What is not there, no library can load by mistake."""
    with files.usual_form("Save the model again with its library."):
        modules = list(files.document(files.beside("model.onnx", "modules.json")))
        body = PurePosixPath(modules[0]["path"] if modules else "")
        config = dict(files.document(files.beside(str(body / "model.onnx"), "config.json")))
        checkpoint = Checkpoint(
            folder, config, modules, task, _tower(config, flags), flags.trust_remote_code
        )
        _refuse_own_code(files, checkpoint)
        paths = _loadable(files, [module["path"] for module in modules if module["path"]], flags)
    for path in paths:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).symlink_to(files.fetch(path).resolve())
        with (folder / path).open("rb") as file:
            if is_lfs_pointer(file.read(64)):
                raise mistake(f"{path} is a Git LFS pointer. Run 'git lfs pull' in its repository.")
    return checkpoint


def fingerprint(checkpoint: Checkpoint) -> str:
    """Hashes the names and the contents of its files."""
    whole = hashlib.sha256()
    for path in sorted(filter(Path.is_file, checkpoint.folder.rglob("*"))):
        with path.open("rb") as file:
            content = hashlib.file_digest(file, "sha256").digest()
        whole.update(bytes(path.relative_to(checkpoint.folder)) + content)
    return whole.hexdigest()


def _tower(config: dict[str, object], flags: ExportFlags) -> str:
    tower = flags.tower.strip().lower()
    has_two = {"text_config", "vision_config"} <= config.keys()
    if tower and not has_two:
        raise mistake("--tower chooses a half of a model such as CLIP. This has one, so drop it.")
    if has_two and tower not in TOWERS:
        raise mistake(
            "It is two models, one for texts and one for pictures. Upload each by itself, with "
            "--tower text and --tower image."
        )
    return tower


def _refuse_own_code(files: Files, checkpoint: Checkpoint) -> None:
    """Refuses early, as transformers would put a stock class in the place of the model's own."""
    own = [one for kind, one in checkpoint.config.get("auto_map", {}).items() if "Model" in kind]
    kinds = (module["type"] for module in checkpoint.modules)
    own += [kind for kind in kinds if not kind.startswith("sentence_transformers.")]
    if own and not checkpoint.trusts_code:
        message = (
            f"{files.location} comes with its own Python code ({own[0]}), which could do anything "
            "on this machine. If you trust it, add --trust-remote-code."
        )
        raise Failure(Exit.MISTAKE, message, "untrusted_code")


def _loadable(files: Files, module_folders: list[str], flags: ExportFlags) -> list[str]:
    """Leaves out other folders, which hold other formats and earlier checkpoints."""
    paths = [
        path
        for path in map(PurePosixPath, files.paths)
        if len(path.parts) == 1 or any(map(path.is_relative_to, module_folders))
    ]
    safe = [path for path in paths if SAFE_WEIGHTS.fullmatch(path.name)]
    pickled = [path for path in paths if PICKLED_WEIGHTS.fullmatch(path.name)]
    pickled = [path for path in pickled if all(path.parent != one.parent for one in safe)]
    if pickled and not flags.trust_pickle:
        message = (
            f"{files.location} has {pickled[0]} and no model.safetensors beside it. Loading a "
            "pickle can run code on this machine. If you trust it, add --trust-pickle."
        )
        raise Failure(Exit.MISTAKE, message, "untrusted_code")
    suffixes = (*_DATA, ".py") if flags.trust_remote_code else _DATA
    return [str(path) for path in paths if path.suffix in suffixes or path in (*safe, *pickled)]
