"""Programs from conda-forge, which `make tools` installs."""

import os
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support import missing

ROOT = Path(__file__).parents[2]


def program(name):
    found = shutil.which(name, path=f"{ROOT / '.tools' / 'bin'}:{os.environ['PATH']}")
    if not found:
        missing(f"{name} is not installed; `make tools` installs it")
    return found


def free_ports(count):
    """All different."""
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


@contextmanager
def server(folder, name, *arguments):
    """It sees none of the developer's variables or configuration."""
    log = folder / f"{name}.log"
    with log.open("wb") as output:
        process = subprocess.Popen(
            [program(name), *arguments],
            cwd=folder,
            env={"HOME": str(folder)},
            stdout=output,
            stderr=subprocess.STDOUT,
        )
    try:
        yield process
    finally:
        process.kill()
        process.wait()
        print(log.read_text()[-4000:])  # Shown if the test has failed.
