"""Reads the models of a Triton model repository, each once, and an ensemble after its members."""

from functools import partial
from pathlib import Path

from enginesmith.cli.deployment.triton_ensemble import convert_ensemble
from enginesmith.cli.deployment.triton_repository import NotServed, TritonModel, read_triton_model
from enginesmith.cli.exits import Failure, mistake
from enginesmith.core.errors import ServiceError
from enginesmith.core.names import NAME
from enginesmith.doctor.refusal import Refusal


class TritonModels:
    def __init__(self, repository: Path, code_folder: Path) -> None:
        """Each ensemble's pipeline is written to `code_folder`."""
        self._repository, self._code_folder = repository, code_folder
        # Each model, or why it is not imported. Members come before their ensembles.
        self.found: dict[str, TritonModel | Exception] = {}

    def read(self, name: str, callers: tuple[str, ...] = ()) -> TritonModel | Exception:
        if name not in self.found:
            folder = self._repository / name
            try:
                model = read_triton_model(folder)
                if model.is_ensemble:
                    member = partial(self._read_member, callers=(*callers, name))
                    model = convert_ensemble(
                        folder, model, member, self._code_folder / f"{name}.py"
                    )
                self.found[name] = model
            except (NotServed, Failure, ServiceError, Refusal, OSError) as error:
                self.found[name] = error
        return self.found[name]

    def _read_member(self, name: str, callers: tuple[str, ...]) -> TritonModel:
        if name in callers:
            raise mistake(f"It is one of its own steps: {' > '.join((*callers, name))}.")
        if not (NAME.fullmatch(name) and (self._repository / name).is_dir()):
            raise mistake(f"Its step {name!r:.80} is no model of {self._repository}.")
        member = self.read(name, callers)
        if isinstance(member, NotServed):
            raise member
        if isinstance(member, Exception):
            raise mistake(f"Its step '{name}' cannot be read.")
        return member
