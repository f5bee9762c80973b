"""Keeps an SQLite file to one machine at a time.

Its log is indexed in shared memory, so writers on two machines would corrupt the file.
"""

import fcntl
import os
from pathlib import Path

from enginesmith.system.settings import SettingsError

# Containers share their machine's.
BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def claim_for_this_machine(database: Path) -> None:
    """Holds the claim until this process ends. Refuses if another machine holds one."""
    ours = BOOT_ID.read_bytes()
    claim = os.open(f"{database}-machine", os.O_RDWR | os.O_CREAT, 0o666)
    # The first byte's lock orders those who start at once. Each user shares the second's.
    fcntl.lockf(claim, fcntl.LOCK_EX, 1, 0)
    try:
        fcntl.lockf(claim, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, 1)
        os.pwrite(claim, ours, 0)
    except (BlockingIOError, PermissionError):
        if os.pread(claim, len(ours), 0) != ours:
            os.close(claim)
            raise SettingsError(
                f"Another machine is using {database}, and SQLite would be corrupted by two. Give "
                "each machine a data folder of its own, and all the same Postgres in "
                "ENGINESMITH_DATABASE_URL and the same ENGINESMITH_BLOB_URL."
            ) from None
    fcntl.lockf(claim, fcntl.LOCK_SH, 1, 1)
    fcntl.lockf(claim, fcntl.LOCK_UN, 1, 0)
