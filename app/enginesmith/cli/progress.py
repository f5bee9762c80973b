"""Live views of a transfer, a job and a build, on stderr."""

import re
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

from rich.console import Group
from rich.live import Live
from rich.progress import (
    BarColumn,
    DownloadColumn,
    MofNCompleteColumn,
    Progress,
    SpinnerColumn,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
    TransferSpeedColumn,
)
from rich.text import Text

from enginesmith.cli.client import CommandClient
from enginesmith.cli.terminal import STYLES, err, say, text
from enginesmith.core.errors import ServiceError

_POLL_SECONDS = 0.25
_SHOWN_LINES = 8
_LAST_LINES_SECONDS = 5
_FINDING = re.compile(r"\S+ (error|warning|info) \[")
_TITLE = TextColumn("{task.description}", markup=False)


def with_bar(title: str, chunks: Iterable[bytes], size: int | None) -> Generator[bytes, None, None]:
    columns = (_TITLE, BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn())
    with Progress(*columns, console=err, transient=True, disable=not err.is_terminal) as bar:
        task = bar.add_task(text(title).plain, total=size)
        for chunk in chunks:
            yield chunk
            bar.advance(task, len(chunk))


@contextmanager
def row_bar(title: str, done: int, total: int, is_shown: bool) -> Iterator[Callable[[int], None]]:
    """Shows a job's progress on a terminal. Yields the function that counts further rows."""
    columns = (_TITLE, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    is_off = not (is_shown and err.is_terminal)
    bar = Progress(*columns, console=err, transient=True, redirect_stdout=False)
    task = bar.add_task(text(title).plain, total=total, completed=done)
    with nullcontext() if is_off else bar:
        yield partial(bar.advance, task)


def watch_build(client: CommandClient, build: Mapping[str, Any], whole_log: bool) -> None:
    """Follows a build until it ends.

    A terminal shows its phase and the log's last lines, a pipe the whole log.
    """
    columns = (SpinnerColumn(), _TITLE, BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    bar, recent = Progress(*columns, console=err), deque[Text](maxlen=_SHOWN_LINES)
    task = bar.add_task("queued", total=None)

    def read_log() -> None:
        with suppress(ServiceError):  # The polling below meets the same trouble, and reports it.
            for line in client.logs(build["id"], follow=True):
                finding = _FINDING.match(line)
                shown = text(line, STYLES[finding[1]] if finding else "dim")
                if whole_log or not err.is_terminal:
                    say(shown, console=err)
                else:
                    shown.no_wrap, shown.overflow = True, "ellipsis"
                    recent.append(shown)

    reader = threading.Thread(target=read_log, daemon=True)
    live = Live(get_renderable=lambda: Group(bar, *tuple(recent)), console=err, transient=True)
    waiting_for = None
    with live:
        reader.start()
        while not build["finished_at"]:
            if build["waiting_for"] not in (None, waiting_for):
                say(f"Waiting for {(waiting_for := build['waiting_for'])}", "yellow", err)
            if build["state"] == "running":
                phase, fraction = text(build["progress"]["phase"]), build["progress"]["fraction"]
                # A task that reaches its total stops its clock, and more phases may follow.
                bar.update(task, description=phase.plain, total=1, completed=min(fraction, 0.99))
            time.sleep(_POLL_SECONDS)
            build = client.build(build["id"])
        reader.join(_LAST_LINES_SECONDS)
