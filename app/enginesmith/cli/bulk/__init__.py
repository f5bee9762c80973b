"""Runs a job: any number of texts or pictures, each of which gets its row from the same build."""

import json
import sys
import tempfile
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from enginesmith.cli.bulk.archive import write_archive
from enginesmith.cli.bulk.journal import ARCHIVE, LINES, Journal, State
from enginesmith.cli.bulk.replies import Failed, Outcome
from enginesmith.cli.bulk.rows import Rows
from enginesmith.cli.bulk.sending import Sender
from enginesmith.cli.client import CommandClient, Document, model_path
from enginesmith.cli.exits import Exit, Failure, mistake
from enginesmith.cli.progress import row_bar
from enginesmith.cli.terminal import err, say

_SHOWN_FAILURES = 10
# These change no answer, so a job may resume with others.
_SCHEDULING = ("timeout_ms", "priority")


def takes_lines(output: Path | None) -> bool:
    return output is not None and output.suffix.lower() in (".jsonl", ".ndjson")


@dataclass
class Job:
    client: CommandClient
    # The build that a new job runs on. A resumed job keeps its own.
    build: Document
    # The stated fields of each request.
    options: dict[str, Any]
    # With none, the rows go to stdout.
    output: Path | None
    concurrency: int

    def run(self, items: Iterable[Any], are_pictures: bool) -> None:
        """Saves or prints a row for each item. Raises a Failure at the end if some rows failed."""
        output = self.output and self.output.resolve()
        if output and (not output.parent.is_dir() or (output.exists() and not output.is_file())):
            raise mistake(f"--output must name a plain file in a folder that exists: {self.output}")
        # Beside the output, as the system's temporary folder may be held in memory.
        with tempfile.TemporaryFile(dir=output and output.parent) as scratch:
            rows = Rows(items, are_pictures, scratch)
            failed = self._save(rows, output) if output else self._print(rows)
        if failed:
            place = f"{self.output} has" if output else "The output has"
            message = f"{failed:,} of {rows.count:,} rows failed. {place} every row in its place."
            path = output and str(self.output)
            raise Failure(Exit.FAILED, message, "rows_failed", path=path, failed=failed)

    def _print(self, rows: Rows) -> int:
        def write(outcome: Outcome) -> None:
            lines = outcome.line if isinstance(outcome, Failed) else outcome.content
            assert isinstance(lines, bytes)
            sys.stdout.buffer.write(lines)
            sys.stdout.buffer.flush()

        return self._send(self._new_build(), rows, 0, write, as_npz=False)

    def _save(self, rows: Rows, output: Path) -> int:
        as_npz = not takes_lines(self.output)
        options = {name: value for name, value in self.options.items() if name not in _SCHEDULING}
        with Journal(output, State(rows.digest, options, self.build["id"]), as_npz) as journal:
            start = journal.state.done
            build = self._earlier_build(journal) if start else self._new_build()
            if start:
                where = f"{build['model']}:{build['version']}, build {build['id']}"
                say(f"Resuming after {start:,} of {rows.count:,} rows, on {where}.", console=err)
            try:
                self._send(build, rows, start, journal.add, as_npz)
            except BaseException:
                if done := journal.state.done:
                    kept = f"{done:,} of {rows.count:,} rows are kept in {journal.folder}."
                    say(f"{kept} The same command resumes the job.", "yellow", err)
                raise
            journal.save()
            if as_npz:
                write_archive(journal, rows)
            journal.finish(ARCHIVE if as_npz else LINES, output)
            return journal.state.failed

    def _send(
        self, build: Document, rows: Rows, start: int, keep: Callable[[Outcome], None], as_npz: bool
    ) -> int:
        """Runs the rows from `start` on, and returns how many of those failed."""
        sender, failed = Sender(self.client, build, self.options, rows, as_npz), 0
        title, is_shown = build["model"], bool(self.output) or not sys.stdout.isatty()
        with (
            row_bar(title, start, rows.count, is_shown) as advance,
            closing(sender.outcomes(start, self.concurrency)) as outcomes,
        ):
            for outcome in outcomes:
                keep(outcome)
                advance(1 if isinstance(outcome, Failed) else outcome.rows)
                if isinstance(outcome, Failed) and (failed := failed + 1) <= _SHOWN_FAILURES:
                    row = json.loads(outcome.line)
                    name = row.get("name") or f"Line {row['index'] + 1}"
                    say(f"{name} failed: {row['error']}", "yellow", err)
        return failed

    def _new_build(self) -> Document:
        """Returns the build for a new job. Naming it must not let a staged version answer."""
        name, is_chosen = self.options["model"], self.options.keys() & {"version", "build"}
        if not is_chosen and self._model()["live_version"] is None:
            message = f"'{name}' has no live version. `enginesmith models {name}` tells why."
            raise Failure(Exit.FAILED, message, "no_live_version")
        return self.build

    def _earlier_build(self, journal: Journal) -> Document:
        builds: list[Document] = self._model()["builds"]
        for build in builds:
            if build["id"] == journal.state.build:
                return build
        raise journal.refusal(f"its build {journal.state.build} is no longer on this server")

    def _model(self) -> Any:
        return self.client.get(model_path(self.options["model"]))
