"""The commands of the README and the guides work as written, and links lead somewhere."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.cli.test_published import EMBEDDER, write
from tests.support import detectors
from tests.support.builds import needs_rtx
from tests.support.models import graph, scale
from tests.support.pictures import colour_classifier, plain
from tests.support.programs import ROOT
from tests.support.service import Service, npz
from tests.tasks.text.test_readings import ENDLESS

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES += sorted(ROOT.glob("examples/*/README.md"))
# Stands in for the Hub's model. The pages state a length that the usual tiny encoder lacks.
PUBLISHED = EMBEDDER | {"onnx/model.onnx": ENDLESS}


def run(command, service, folder):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "ENGINESMITH_URL": service.url, "no_proxy": "*"}
    command = command.replace("localhost:8000", service.url)
    return subprocess.run(
        command, shell=True, cwd=folder, env=environment, capture_output=True, text=True
    )


def test_the_readme_runs(tmp_path):
    blocks = re.findall(r"```sh\n(.*?)```", PAGES[0].read_text(), re.DOTALL)
    # The tests' own environment and service stand in for those of `make run`.
    commands = [c for c in "".join(blocks).splitlines() if not c.startswith(("make ", ". .venv"))]
    published = str(write(tmp_path / "export", PUBLISHED))
    with Service(tmp_path / "service") as service:
        done = [run(re.sub(r"hf:\S+", published, command), service, ROOT) for command in commands]
        assert [one.stderr for one in done if one.returncode] == []
        printed = [one.stdout for one in done]
        model = service.http.get("/models/classifier").json()
    assert "Cosine similarity" in printed[1]
    assert json.loads(printed[2])["build"]["verification"]["passed"]
    (shares,) = json.loads(printed[3])["outputs"]["probabilities"]["data"]
    assert (len(shares), sum(shares)) == (3, pytest.approx(1))
    assert (len(model["versions"]), model["live_version"]) == (2, 1)


@needs_rtx
def test_the_guides_run(tmp_path):
    classifier = colour_classifier()
    for node in classifier.graph.node:
        node.input[:] = ["input" if name == "x" else name for name in node.input]
    classifier.graph.input[0].name = "input"
    files = {
        **{f"export/{name}": content for name, content in PUBLISHED.items()},
        "resnet50.onnx": classifier,
        "labels.txt": b"red\ngreen\nblue",
        "cat.jpg": plain("green", kind="JPEG"),
        "yolo.onnx": detectors.yolo(names="{0: 'car', 1: 'bus'}"),
        "street.jpg": plain("red", kind="JPEG"),
        "geometry.onnx": graph("g (float[N, 2, 2] x) => (float[N] y) { [det] y = Det(x) }"),
        "model.onnx": scale(2),
        "retrained.onnx": scale(3),
        "inputs.npz": npz(x=np.random.default_rng(0).random((20, 4), np.float32)),
    }
    folder, page = write(tmp_path / "files", files), (ROOT / "docs" / "guides.md").read_text()
    printed = ""
    with Service(tmp_path / "service") as service:
        for command in "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).splitlines():
            done = run(re.sub(r"hf:\S+", "export", command), service, folder)
            assert done.returncode == command.endswith("# exits 1"), (command, done.stderr)
            printed += done.stdout
        assert service.http.get("/models/ranker").json()["live_version"] == 1
    (finding,) = re.findall(r"```\n(error:.*?)```", page, re.DOTALL)
    assert finding in PAGES[0].read_text()
    for expected in (finding, "Cosine similarity", '"embedding":[', '"label":"green"', " car"):
        assert expected in printed
    assert Image.open(folder / "boxes" / "1-street.png").size == (40, 30)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / (file or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", one).replace(" ", "-") for one in headings]
