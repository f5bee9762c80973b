"""Temporary folders that are removed even if their owner is killed."""

import asyncio
import fcntl
import os
import shutil
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from pathlib import Path

from enginesmith.system.settings import Settings


@contextmanager
def scratch_folder(settings: Settings, purpose: str) -> Iterator[Path]:
    """In the data folder, as /tmp may be small. Its owner holds a lock on it while it lives."""
    root = _root(settings)
    with _locked(root, fcntl.LOCK_SH):  # Keeps a sweep out until the new folder is locked.
        folder = Path(tempfile.mkdtemp(prefix=f"{purpose}-", dir=root))
        owner = os.open(folder, os.O_RDONLY)
        fcntl.flock(owner, fcntl.LOCK_EX)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os.close(owner)


@asynccontextmanager
async def scratch_folder_off_loop(settings: Settings, purpose: str) -> AsyncIterator[Path]:
    """To remove gigabytes can take seconds."""
    stack = ExitStack()
    try:
        yield await asyncio.to_thread(stack.enter_context, scratch_folder(settings, purpose))
    finally:
        await asyncio.to_thread(stack.close)


def sweep_scratch(settings: Settings) -> None:
    """Remove the folders whose owners are gone."""
    root = _root(settings)
    with _locked(root, fcntl.LOCK_EX):
        folders = list(root.iterdir())
    for folder in folders:
        try:
            with _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
                shutil.rmtree(folder, ignore_errors=True)
        except (BlockingIOError, FileNotFoundError, PermissionError):
            continue


def _root(settings: Settings) -> Path:
    root = settings.data_path / "tmp"
    root.mkdir(parents=True, exist_ok=True)
    return root


@contextmanager
def _locked(folder: Path, mode: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, mode)
        yield
    finally:
        os.close(descriptor)
