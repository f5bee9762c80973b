"""What commands print. Results go to stdout; progress and errors to stderr."""

import json
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

from rich.console import Console
from rich.table import Table
from rich.text import Text

from enginesmith.cli.exits import Failure

out = Console(markup=False, emoji=False, highlight=False)
err = Console(markup=False, emoji=False, highlight=False, stderr=True)

STYLES = {
    **dict.fromkeys(("succeeded", "ready", "repaired"), "green"),
    **dict.fromkeys(("failed", "error", "unavailable"), "red"),
    **dict.fromkeys(("cancelled", "warning"), "yellow"),
    **dict.fromkeys(("running", "loading", "info"), "cyan"),
}
# A pipe has no width, and `grep` wants whole rows.
_PIPE_WIDTH = 4096
_UNITS = (("d", 86_400), ("h", 3600), ("min", 60))


def text(value: object, style: str = "") -> Text:
    """Names and logs come from uploads, and must not steer the terminal."""
    return Text("".join(c if c.isprintable() else " " for c in str(value)), style)


def state(name: str) -> Text:
    return text(name, STYLES.get(name, ""))


def say(line: object, style: str = "", console: Console = out) -> None:
    """Unwrapped, so that it can be pasted."""
    console.print(line if isinstance(line, Text) else text(line, style), soft_wrap=True)


def show_json(document: object, indent: int | None = 2) -> None:
    print(json.dumps(document, indent=indent), flush=True)


def show_table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], console: Console = out
) -> None:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        table.add_column(text(heading), overflow="fold")
    for row in rows:
        table.add_row(*(c if isinstance(c, Text) else text("-" if c is None else c) for c in row))
    (console if console.is_terminal else Console(width=_PIPE_WIDTH, stderr=console.stderr)).print(
        table
    )


def show_failure(failure: Failure, as_json: bool) -> None:
    if as_json:
        show_json(failure.body)
    say(text("enginesmith: ", "red") + text(failure), console=err)


def age(time: str) -> str:
    return f"{duration(time, datetime.now(UTC).isoformat())} ago"


def duration(start: str, end: str) -> str:
    seconds = max((datetime.fromisoformat(end) - datetime.fromisoformat(start)).total_seconds(), 0)
    unit, size = next((pair for pair in _UNITS if seconds >= 2 * pair[1]), ("s", 1))
    return f"{seconds / size:.0f} {unit}"
