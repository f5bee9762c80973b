"""The Python client, with the ways in which commands name models and builds."""

import re

from enginesmith.cli.exits import Exit, Failure, mistake
from enginesmith.cli.flags import ServerFlags
from enginesmith.client import Client, NotFound
from enginesmith.client.connection import Document as Document
from enginesmith.client.connection import model_path as model_path

_ID_LENGTH = 32
_SHORTEST_ID = 4


class CommandClient(Client):
    def __init__(self, flags: ServerFlags, trust_env: bool = True) -> None:
        """Connects as the flags say.

        Without `trust_env`, no proxy that the environment names is used.
        """
        super().__init__(flags.url, flags.key, verify=flags.cacert or True, trust_env=trust_env)

    def find_builds(self, reference: str) -> list[Document]:
        """Finds builds, newest first, for MODEL, MODEL:VERSION, or an id or its start."""
        name, version = split_version(reference)
        try:
            found: list[Document] = self.get(model_path(name, version))["builds"]
        except NotFound:
            is_id = re.fullmatch(f"[0-9a-f]{{{_SHORTEST_ID},{_ID_LENGTH}}}", name.lower())
            if version or not is_id:
                raise
            if len(name) == _ID_LENGTH:
                return [self.get(f"/builds/{name.lower()}")]
            found = [one for one in self.items("/builds") if one["id"].startswith(name.lower())]
            if len(found) > 1:
                raise mistake(f"{len(found)} builds start with '{name}'. Give more.") from None
        if not found:
            raise Failure(Exit.NOT_FOUND, f"There is no model or build '{name}'.", "unknown_build")
        return found

    def find_build_of(self, model: Document, reference: str) -> Document:
        """Looks among the model's own builds first, as an infer key may list no others."""
        start = reference.strip().lower()
        own: list[Document] = [one for one in model["builds"] if one["id"].startswith(start)]
        is_named = len(own) == 1 and len(start) >= _SHORTEST_ID
        return own[0] if is_named else self.find_builds(reference)[0]

    def find_target(self, reference: str) -> tuple[str, int | None, str | None]:
        """Returns the model, and the version and the build as far as the reference names them."""
        name, version = split_version(reference)
        found = self.find_builds(reference)[0]
        if found["model"] == name:
            return name, version, None
        return found["model"], found["version"], found["id"]


def split_version(reference: str) -> tuple[str, int | None]:
    match = re.fullmatch(r"(\w[\w.-]*)(?::([1-9]\d{0,8}))?", reference.strip(), re.ASCII)
    if match is None:
        raise mistake(f"'{reference}' is not a name such as resnet50, or resnet50:2 for a version.")
    return match[1], int(match[2]) if match[2] else None


def serving_build(model: Document, version: int | None) -> Document:
    """Returns the build that answers requests or, failing that, the newest that has an engine."""
    number = version or model["live_version"]
    serving = [one["serving"]["build"] for one in model["versions"] if one["version"] == number]
    builds: list[Document] = [b for b in model["builds"] if number in (None, b["version"])]
    if not builds:
        message = f"Model '{model['name']}' has no version {number}."
        raise Failure(Exit.NOT_FOUND, message, "unknown_version")
    return max(builds, key=lambda build: (build["id"] in serving, build["state"] == "succeeded"))
