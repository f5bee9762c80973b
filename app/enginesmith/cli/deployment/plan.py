"""What differs between declared models and a server's, and the steps that would mend it."""

import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import msgspec
import typer

from enginesmith.cli.client import CommandClient
from enginesmith.cli.exits import Exit, Failure
from enginesmith.cli.terminal import err, say, show_json, show_table
from enginesmith.client.examples import examples_json
from enginesmith.client.uploads import weights_beside
from enginesmith.core.errors import ServiceError
from enginesmith.options.build import FILE_OPTIONS
from enginesmith.options.parsing import parse_options

Document = Mapping[str, Any]


@dataclass(frozen=True)
class Declared:
    """Describes one upload that a manifest or a repository asks for."""

    model: Path
    # The build's options, as a form spells them.
    fields: dict[str, str]
    # By the upload's name for each: examples, sample, labels and tokenizer.
    files: dict[str, Path] = field(default_factory=dict)
    # Such as tags. They are sent, and never compared.
    extras: dict[str, Any] = field(default_factory=dict)
    # A pipeline's files, or weights that are not beside their model.
    data: list[Path] = field(default_factory=list)
    # A pipeline's models. None stands for the live version.
    uses: dict[str, int | None] = field(default_factory=dict)

    def differences(self, version: Document, live: Mapping[str, int | None] = {}) -> list[str]:
        """Names the parts that differ from a version, as `if_changed` does, but with no upload.

        `live` has each model's live version, or None where that is about to change.
        """
        build = version["builds"][-1]
        files = {"file": self.model, **dict.fromkeys(FILE_OPTIONS)} | self.files
        differs = {
            part: (path and self._digest(part, path)) != (version[part] or {}).get("sha256")
            for part, path in files.items()
        }
        theirs = {PurePath(at).name: blob["sha256"] for at, blob in version["data"].items()}
        data = (*weights_beside(self.model), *self.data)
        differs["data"] = {path.name: _sha256(path) for path in data} != theirs
        uses = {name: stated or live.get(name) for name, stated in self.uses.items()}
        differs["uses"] = uses != (version.get("uses") or {})
        options = msgspec.json.decode(msgspec.json.encode(parse_options(self.fields)))
        if options["backend"] == "auto":
            del options["backend"]
        differs |= {name: value != build["options"].get(name) for name, value in options.items()}
        differs["its build did not succeed"] = build["state"] in ("failed", "cancelled")
        return [part for part in differs if differs[part]]

    def _digest(self, part: str, path: Path) -> str:
        """Returns the SHA-256 of what an upload would send for a file."""
        if part == "examples":
            return hashlib.sha256(examples_json(path, self.model)).hexdigest()
        return _sha256(path)


@dataclass
class Step:
    model: str
    action: str
    reason: str
    # None for a step that only tells.
    carry_out: Callable[[], object] | None = None
    error: str | None = None
    # It is skipped if an earlier step of one of these models has failed.
    needs: Collection[str] = ()


def upload_step(client: CommandClient, name: str, declared: Declared, reason: str) -> Step:
    def upload() -> None:
        options: dict[str, Any] = {**declared.fields, **declared.files, **declared.extras}
        uses = (f"{used}:{number}" if number else used for used, number in declared.uses.items())
        options |= {"data": declared.data, "uses": ",".join(uses) or None}
        reply = client.upload(declared.model, name=name, **options)
        if reply["build"]["state"] != "succeeded":
            waiting = reply["build"]["waiting_for"] or "its end"
            raise ServiceError(f"Build {reply['build']['id']} still waits for {waiting}")

    return Step(name, "upload", reason, upload, needs=declared.uses)


def setting_steps(
    client: CommandClient, name: str, model: Document | None, wanted: Document, is_uploaded: bool
) -> Iterator[Step]:
    """Yields the step that changes a model's settings, if they differ.

    `wanted` holds fields of PATCH /models/NAME.
    """
    now = {"keep_loaded": False, "replicas": 1, "isolated": False, **(model or {})}
    now["live_version"] = model["live_version"] if model and model["pinned"] else None
    if changes := {key: value for key, value in wanted.items() if value != now[key]}:
        shown = ", ".join(f"{key}={msgspec.json.encode(v).decode()}" for key, v in changes.items())
        stored = [version["version"] for version in model["versions"]] if model else []
        pin = changes.get("live_version")
        # An upload's number is above the stored ones, and known only when it is made.
        if pin is None or pin in stored or (is_uploaded and pin > max(stored, default=0)):
            yield Step(name, "set", shown, partial(client.update_model, name, **changes))
        else:
            yield Step(name, "set", shown, error=f"It has no version {pin} to make live.")


def not_live_steps(model: Document, is_replaced: bool) -> Iterator[Step]:
    """Yields a note if the declared model is not live.

    A pin or a staged version is someone's decision, so it is told and not undone.
    """
    name, live, newest = model["name"], model["live_version"], model["versions"][-1]
    if not is_replaced and newest.get("staged"):
        fix = f"enginesmith promote {name}:{newest['version']}"
        yield Step(name, "note", f"it is not live, as it is staged; to end that: {fix}")
    elif model["pinned"] and (is_replaced or live != newest["version"]):
        fix = f"enginesmith rollback {name} --latest"
        yield Step(name, "note", f"it is not live, as version {live} is pinned; to end that: {fix}")


def callees_first(uses: Mapping[str, Collection[str]]) -> list[str]:
    """Orders models so that each follows those that it uses, and otherwise keeps its place."""
    ordered: dict[str, None] = {}

    def place(name: str, callers: tuple[str, ...]) -> None:
        if name in uses and name not in ordered and name not in callers:
            for used in uses[name]:
                place(used, (*callers, name))
            ordered[name] = None

    for name in uses:
        place(name, ())
    return list(ordered)


def carry_out(steps: list[Step], dry_run: bool, as_json: bool) -> None:
    """Runs the steps, and shows how each ended. A failure stops no other upload."""
    failed: set[str] = set()
    for step in () if dry_run else steps:
        if step.action == "set" and step.model in failed:
            step.error = "Skipped, as the upload failed."
        elif lacking := failed.intersection(step.needs):
            step.error = f"Skipped, as it uses '{min(lacking)}', which failed."
            failed.add(step.model)
        elif step.carry_out:
            say(f"{step.model}: {step.action} ({step.reason})", console=err)
            try:
                step.carry_out()
            except (ServiceError, Failure) as error:
                step.error = str(error)
                failed.add(step.model)
    failed = {step.model for step in steps if step.error}
    rows = [
        {k: v for k, v in vars(step).items() if k not in ("carry_out", "needs")} for step in steps
    ]
    if as_json:
        show_json({"dry_run": dry_run, "steps": rows})
    else:
        table = [(s.model, "FAILED" if s.error else s.action, s.error or s.reason) for s in steps]
        show_table(("MODEL", "WOULD" if dry_run else "DID", "WHY"), table)
    if failed:
        say(f"Failed: {', '.join(sorted(failed))}", "red", err)
        raise typer.Exit(Exit.FAILED)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
