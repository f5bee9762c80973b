"""Keeps an unfinished job's rows in a folder, so that the same command can resume it."""

import fcntl
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Self

import msgspec
from msgspec.structs import replace

from enginesmith.cli.bulk.replies import Answered, Failed, Outcome
from enginesmith.cli.exits import Exit, Failure, mistake
from enginesmith.core.tensors import Arrays

# The folder's files. Beside them, each array's answered rows lie in a file of their own.
LINES, FAILURES, ARCHIVE = "rows.jsonl", "failures.jsonl", "rows.npz"
_STATE, _NEXT_STATE = "state.json", "state.next"
_SAVE_SECONDS = 1


class Layout(msgspec.Struct, frozen=True):
    """Describes one row of an output, and names the file of its rows."""

    file: str
    dtype: str
    shape: tuple[int, ...]


class State(msgspec.Struct, frozen=True):
    input_digest: str
    options: dict[str, Any]
    build: str
    done: int = 0
    failed: int = 0
    # The bytes of each file that belong to the rows that are done.
    sizes: dict[str, int] = {}
    layouts: dict[str, Layout] = {}


class Journal:
    def __init__(self, output: Path, fresh: State, as_npz: bool) -> None:
        """Opens the job that was begun for `output`, or else begins the `fresh` one."""
        self.folder, self._as_npz = output.with_name(f"{output.name}.unfinished"), as_npz
        self._files: dict[str, IO[bytes]] = {}
        self._saved_at, self._is_finished = time.monotonic(), False
        self.folder.mkdir(exist_ok=True)
        self._lock = os.open(self.folder, os.O_RDONLY)
        try:
            self._take_lock()
            self.state = self._resumed(fresh) if (self.folder / _STATE).exists() else fresh
        except BaseException:
            os.close(self._lock)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            if self.state.done and not self._is_finished:
                self.save()
            else:
                self._remove()
        finally:
            os.close(self._lock)
            for file in self._files.values():
                file.close()

    def add(self, outcome: Outcome) -> None:
        state, layouts = self.state, self.state.layouts
        contents: dict[str, bytes]
        if isinstance(outcome, Failed):
            contents = {FAILURES if self._as_npz else LINES: outcome.line}
        elif isinstance(outcome.content, bytes):
            contents = {LINES: outcome.content}
        else:
            layouts = self._checked_layouts(outcome.content)
            contents = {layouts[name].file: a.tobytes() for name, a in outcome.content.items()}
        sizes = {name: self._append(name, content) for name, content in contents.items()}
        # In one step, so that an interruption leaves a state that agrees with the files.
        self.state = replace(
            state,
            done=state.done + (outcome.rows if isinstance(outcome, Answered) else 1),
            failed=state.failed + isinstance(outcome, Failed),
            sizes=state.sizes | sizes,
            layouts=layouts,
        )
        if time.monotonic() - self._saved_at > _SAVE_SECONDS:
            self.save()

    def save(self) -> None:
        """Puts the rows on disk, and only then the state that counts them."""
        for file in self._files.values():
            _sync(file)
        with (self.folder / _NEXT_STATE).open("wb") as file:
            file.write(msgspec.json.encode(self.state))
            _sync(file)
        (self.folder / _NEXT_STATE).replace(self.folder / _STATE)
        self._saved_at = time.monotonic()

    def finish(self, name: str, output: Path) -> None:
        """Makes one of the folder's files the job's output."""
        with (self.folder / name).open("ab") as file:
            _sync(file)
        (self.folder / name).replace(output)
        self._is_finished = True

    def refusal(self, cause: str) -> Failure:
        message = f"The unfinished job cannot resume: {cause}. To start again, delete {self.folder}"
        return Failure(Exit.MISTAKE, message, "cannot_resume")

    def _take_lock(self) -> None:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise mistake(f"Another command is running the job in {self.folder}.") from None

    def _resumed(self, fresh: State) -> State:
        try:
            state = msgspec.json.decode((self.folder / _STATE).read_bytes(), type=State)
        except msgspec.DecodeError:
            raise self.refusal(f"{_STATE} is damaged") from None
        if state.input_digest != fresh.input_digest:
            raise self.refusal("the input has changed")
        for name in sorted(state.options.keys() | fresh.options.keys()):
            if (earlier := state.options.get(name)) != fresh.options.get(name):
                stated = f"no {name}" if earlier is None else f"{name}={earlier}"
                raise self.refusal(f"it began with {stated}")
        for name, size in state.sizes.items():
            path = self.folder / name
            if path.parent != self.folder or not path.is_file() or path.stat().st_size < size:
                raise self.refusal(f"{name} has lost rows")
        # A killed job leaves rows that its state does not count.
        for name in {LINES, FAILURES, *state.sizes}:
            with suppress(FileNotFoundError):
                os.truncate(self.folder / name, state.sizes.get(name, 0))
        return state

    def _checked_layouts(self, arrays: Arrays) -> dict[str, Layout]:
        layouts = {
            name: Layout(f"{number}.rows", array.dtype.str, array.shape[1:])
            for number, (name, array) in enumerate(sorted(arrays.items()))
        }
        if self.state.layouts not in ({}, layouts):
            self.state = replace(self.state, done=0)  # No command could finish it.
            raise mistake("This model's rows differ in size, so save them as .jsonl, not .npz.")
        return layouts

    def _append(self, name: str, content: bytes) -> int:
        """Adds to a file, and returns its size."""
        size = self.state.sizes.get(name, 0)
        if name not in self._files:
            self._files[name] = (self.folder / name).open("ab" if size else "wb")
        return size + self._files[name].write(content)

    def _remove(self) -> None:
        for name in (_STATE, _NEXT_STATE, LINES, FAILURES, ARCHIVE, *self.state.sizes):
            (self.folder / name).unlink(missing_ok=True)
        with suppress(OSError):  # Someone has put other files in it.
            self.folder.rmdir()


def _sync(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())
