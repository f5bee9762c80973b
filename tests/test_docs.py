"""The README's commands work as they are written, and the docs' links lead somewhere."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.programs import ROOT
from tests.support.service import Service

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_readme_runs(tmp_path):
    blocks = re.findall(r"```sh\n(.*?)```", PAGES[0].read_text(), re.DOTALL)
    # The tests' own environment and service stand in for those of `make run`.
    commands = [c for c in "".join(blocks).splitlines() if not c.startswith(("make ", ". .venv"))]
    with Service(tmp_path) as service:
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        environment = os.environ | {"PATH": path, "ENGINESMITH_URL": service.url, "no_proxy": "*"}
        printed = [
            subprocess.check_output(
                command.replace("localhost:8000", service.url),
                shell=True,
                cwd=ROOT,
                env=environment,
                text=True,
            )
            for command in commands
        ]
        model = service.http.get("/models/classifier").json()
    assert json.loads(printed[0])["build"]["verification"]["passed"]
    (shares,) = json.loads(printed[1])["outputs"]["probabilities"]["data"]
    assert (len(shares), sum(shares)) == (3, pytest.approx(1))
    assert (len(model["versions"]), model["live_version"]) == (2, 1)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (file or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", one).replace(" ", "-") for one in headings]
