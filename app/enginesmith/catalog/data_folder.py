"""Where a data folder keeps its SQLite database."""

import shlex
from pathlib import Path
from urllib.parse import unquote

from enginesmith.system.settings import SettingsError

_SQLITE_HEADER = b"SQLite format 3\0"


def database_file(folder: Path) -> Path:
    """Refuses a folder that was in use while its database lay elsewhere."""
    file = folder / "enginesmith.db"
    # Release 0.1.0 read this path as a URL, which ends at '?' and in which '%20' is a space.
    stray = Path(unquote(str(file).partition("?")[0]))
    was_used = any((folder / name).is_dir() for name in ("blobs", "tmp"))
    if was_used and not file.exists() and _is_sqlite(stray):
        # The newest writes may still be in the write-ahead log.
        ends = [end for end in ("", "-wal") if Path(f"{stray}{end}").exists()]
        copies = [shlex.join(["cp", f"{stray}{end}", f"{file}{end}"]) for end in ends]
        raise SettingsError(
            f"The database of {folder} is not in that folder: enginesmith 0.1.0 put it at {stray}. "
            "Stop every service that uses it, then bring it here:\n"
            f"  {' && '.join(copies)}\n"
            "If other data folders shared it, copy what is in their 'blobs' into this one's too. "
            "To start with no models instead, use a new data folder."
        )
    return file


def _is_sqlite(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER
