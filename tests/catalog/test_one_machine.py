"""An SQLite file on a disk that two machines have mounted."""

import subprocess
import sys
from contextlib import contextmanager

from tests.support.service import PATIENCE, Process

OTHER_MACHINE = """
import pathlib, sys
from enginesmith.catalog import one_machine
if sys.argv[2]:
    one_machine.BOOT_ID = pathlib.Path(sys.argv[2])
one_machine.claim_for_this_machine(pathlib.Path(sys.argv[1]))
print(flush=True)
sys.stdin.read()
"""


@contextmanager
def held(database, boot_id=""):
    command = [sys.executable, "-c", OTHER_MACHINE, database, boot_id]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        yield


def test_a_second_machine_is_refused_until_the_first_has_stopped(tmp_path):
    def migrate():
        with Process(tmp_path, "migrate", data_dir=tmp_path) as command:
            return command.process.wait(PATIENCE), command.log

    (boot_id := tmp_path / "boot_id").write_text("another machine")
    with held(tmp_path / "enginesmith.db", boot_id):
        status, log = migrate()
    assert status == 2
    assert "Another machine is using" in log
    with held(tmp_path / "enginesmith.db"):
        assert migrate()[0] == 0
