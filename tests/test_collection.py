"""pytest passes over some folders and file names without a word."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_every_file_that_holds_tests_is_collected():
    written = {
        str(path.relative_to(ROOT))
        for path in ROOT.glob("tests/**/*.py")
        if re.search(r"^(async def |def |class )[Tt]est_?[A-Za-z]", path.read_text(), re.MULTILINE)
    }
    command = [sys.executable, "-m", "pytest", "--collect-only", "--quiet"]
    listing = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert written == {line.partition("::")[0] for line in listing.splitlines() if "::" in line}
