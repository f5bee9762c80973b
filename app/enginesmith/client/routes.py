"""`Client`: a method for each route."""

from __future__ import annotations

import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, cast

from enginesmith.client import downloads
from enginesmith.client.connection import Document, model_path, segment
from enginesmith.client.inference import InferenceMethods, stated
from enginesmith.client.uploads import FilePath, Progress, open_form

if TYPE_CHECKING:
    from enginesmith.api.routes.schemas import Accepted, Build, Model, Version


class Client(InferenceMethods):
    """Talks to one server.

    Threads may share it. Refusals are raised as ServiceError's subclasses.
    """

    def upload(
        self,
        path: FilePath,
        *,
        wait: bool = True,
        idempotency_key: str | None = None,
        progress: Progress | None = None,
        **options: Any,
    ) -> Accepted:
        """Makes a new version. `options` are the upload's fields, as Python values."""
        return self._send("/models", path, options, wait, idempotency_key, progress)

    def refit(
        self,
        model: str,
        path: FilePath,
        *,
        wait: bool = True,
        idempotency_key: str | None = None,
        progress: Progress | None = None,
        **files: Any,
    ) -> Accepted:
        """Makes a new version from the live engine and new weights."""
        route = f"{model_path(model)}/refit"
        return self._send(route, path, files, wait, idempotency_key, progress)

    def rebuild(self, model: str, version: int, *, wait: bool = True, **options: Any) -> Accepted:
        """Builds a version again with the newest build's options, changed as given.

        None resets one.
        """
        return self._queue(f"{model_path(model, version)}/builds", wait, json=options)

    def tune(self, model: str, *, wait: bool = True, **options: Any) -> Accepted:
        return self._queue(f"{model_path(model)}/tune", wait, json=options)

    def models(self) -> list[Model]:
        return list(self.items("/models"))

    def model(self, name: str) -> Model:
        return cast("Model", self.get(model_path(name)))

    def version(self, model: str, version: int) -> Version:
        return cast("Version", self.get(model_path(model, version)))

    def update_model(self, name: str, **changes: Any) -> Model:
        """Changes a model. `live_version=2` pins, and `live_version=None` follows the newest."""
        return cast("Model", self.call("PATCH", model_path(name), json=changes))

    def update_version(self, model: str, version: int, **changes: Any) -> Version:
        return cast("Version", self.call("PATCH", model_path(model, version), json=changes))

    def promote(self, model: str, version: int, *, build: str | None = None) -> Model:
        """Makes a version live, with its staged build if it has one, and ends its canary."""
        route = f"{model_path(model, version)}/promote"
        return cast("Model", self.call("POST", route, json=stated(build=build)))

    def rollback(
        self,
        model: str,
        version: int | None = None,
        *,
        build: str | None = None,
        idempotency_key: str | None = None,
    ) -> Model:
        """Pins what was live before, or what is named, and ends the canary and the shadow."""
        route, body = f"{model_path(model)}/rollback", stated(version=version, build=build)
        return cast("Model", self.call("POST", route, json=body, headers=_once(idempotency_key)))

    def compare(
        self,
        model: str,
        version: int | None = None,
        *,
        build: str | None = None,
        against: int | str | None = None,
    ) -> Document:
        """Compares two versions, by default the newest and the live one.

        `against` may be a build.
        """
        body = stated(version=version, build=build, against=against)
        return cast(Document, self.call("POST", f"{model_path(model)}/compare", json=body))

    def delete(self, model: str, version: int | None = None) -> None:
        self.call("DELETE", model_path(model, version))

    def load(self, model: str) -> None:
        self.call("POST", f"/v2/repository{model_path(model)}/load")

    def unload(self, model: str) -> None:
        self.call("POST", f"/v2/repository{model_path(model)}/unload")

    def traffic(self, model: str) -> Document:
        return cast(Document, self.get(f"{model_path(model)}/traffic"))

    def usage(self, model: str) -> Document:
        return cast(Document, self.get(f"{model_path(model)}/usage"))

    def builds(self, model: str | None = None, states: Sequence[str] = ()) -> Iterator[Build]:
        """Lists the builds, newest first."""
        return self.items("/builds", model=model, state=states)

    def build(self, build_id: str) -> Build:
        return cast("Build", self.get(_build_path(build_id)))

    def cancel(self, build_id: str) -> Build:
        return cast("Build", self.call("POST", f"{_build_path(build_id)}/cancel"))

    def logs(self, build_id: str, *, follow: bool = False) -> Iterator[str]:
        """Yields a build's log line by line and, with `follow`, until the build ends."""
        with self.stream("GET", f"{_build_path(build_id)}/logs", params={"follow": follow}) as log:
            yield from log.iter_lines()

    def download(
        self,
        build_id: str,
        path: FilePath = ".",
        *,
        kind: Literal["engine", "onnx", "reproducer"] = "engine",
    ) -> Path:
        """Downloads a build's engine or graph to a file or into a folder, and checks its
        SHA-256."""
        with self.stream("GET", f"{_build_path(build_id)}/{segment(kind)}") as response:
            file = downloads.destination(response, Path(path).expanduser())
            downloads.save(response, response.iter_bytes(), file)
        return file

    def keys(self) -> list[Document]:
        return list(self.items("/keys"))

    def add_key(
        self, name: str, role: str = "infer", models: Sequence[str] | None = None
    ) -> Document:
        """Makes a key. Its secret is in `key`, this once."""
        patterns = [models] if isinstance(models, str) else models
        body = {"name": name, "role": role, "models": patterns}
        return cast(Document, self.call("POST", "/keys", json=body))

    def revoke_key(self, name: str) -> None:
        self.call("DELETE", f"/keys/{segment(name)}")

    def events(self, model: str | None = None, key: str | None = None) -> Iterator[Document]:
        """Lists the recorded changes, newest first."""
        return self.items("/events", model=model or None, key=key or None)

    def system(self) -> Document:
        return cast(Document, self.get("/system"))

    def metrics(self) -> str:
        with self.stream("GET", "/metrics") as response:
            return response.read().decode()

    def _send(
        self,
        route: str,
        path: FilePath,
        options: Document,
        wait: bool,
        key: str | None,
        progress: Progress | None,
    ) -> Accepted:
        with open_form(path, options, progress) as form:
            headers = form.headers | _once(key)
            return self._queue(route, wait, content=form, headers=headers)

    def _queue(self, route: str, wait: bool, **request: Any) -> Accepted:
        return cast("Accepted", self.call("POST", route, params={"wait": wait}, **request))


def _once(key: str | None) -> dict[str, str]:
    """Returns the header that makes a request safe to send again."""
    return {"Idempotency-Key": key or uuid.uuid4().hex}


def _build_path(build_id: str) -> str:
    return f"/builds/{segment(build_id)}"
