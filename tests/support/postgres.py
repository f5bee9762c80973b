"""A Postgres server of the tests' own, and a PgBouncer in front of it."""

import os
import shutil
import socket
import subprocess
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path

from tests.support import missing
from tests.support.service import eventually


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Postgres:
    def __init__(self):
        on_path = shutil.which("initdb")
        found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")) or [on_path]
        if not found[-1]:
            missing("Postgres is not installed")
        self._programs = Path(found[-1]).parent
        # It refuses to run as root.
        self._user = "nobody" if os.geteuid() == 0 else None
        self._folder = Path(tempfile.mkdtemp(prefix="enginesmith-postgres-"))
        if self._user:
            shutil.chown(self._folder, self._user)
        self.port = free_port()
        self._run("initdb", "-D", "data", "-U", "test", "-A", "trust", "-E", "UTF8", "--no-sync")
        self.start()

    def start(self):
        options = f"-p {self.port} -h 127.0.0.1 -k {self._folder} -c fsync=off"
        self._run("pg_ctl", "start", "-w", "-D", "data", "-l", "log", "-o", options)

    def stop(self, mode="fast"):
        self._run("pg_ctl", "stop", "-w", "-D", "data", "-m", mode)

    def new_database(self):
        name = f"d{uuid.uuid4().hex}"
        self._run("createdb", "-h", "127.0.0.1", "-p", str(self.port), "-U", "test", name)
        return f"postgresql://test@127.0.0.1:{self.port}/{name}"

    def copy_of(self, url):
        """Loads a dump of that database into a new one, and returns its URL."""
        copy, dump = self.new_database(), f"{uuid.uuid4().hex}.dump"
        self._run("pg_dump", "--format=custom", "--file", dump, url)
        self._run("pg_restore", "--dbname", copy, dump)
        return copy

    @contextmanager
    def behind_pgbouncer(self):
        """The URL of a new database, in transaction mode, with two connections for all clients."""
        program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
        if not program:
            missing("PgBouncer is not installed")
        port, name = free_port(), self.new_database().rpartition("/")[2]
        (config := self._folder / f"{name}.ini").write_text(
            f"[databases]\n{name} = host=127.0.0.1 port={self.port} user=test\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\ndefault_pool_size = 2\n"
        )
        log = config.with_suffix(".log")
        with log.open("wb") as output:
            process = subprocess.Popen([program, config], user=self._user, stderr=output)
        try:
            eventually(lambda: "process up" in log.read_text() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            yield f"postgresql://test@127.0.0.1:{port}/{name}"
        finally:
            process.kill()
            process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if (self._folder / "data" / "postmaster.pid").exists():
            self.stop("immediate")
        shutil.rmtree(self._folder)

    def _run(self, program, *arguments):
        subprocess.run(
            [self._programs / program, *arguments],
            cwd=self._folder,
            user=self._user,
            check=True,
            stdout=subprocess.DEVNULL,
        )
