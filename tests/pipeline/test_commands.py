"""Pipelines on the command line."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.cli.test_commands import run_on
from tests.support.models import scale
from tests.support.operations import factor_of
from tests.support.pipelines import ADMIN, CHAIN, ROW, example

SPELLING = """
from pathlib import Path

INPUTS = {"file": "FILE", "greeting": "BYTES?"}
END = Path(__file__).with_name("end.txt").read_text()

async def infer(inputs, models):
    for word in (inputs["greeting"].item(), *inputs["file"].decode().split(), END):
        yield {"word": word}
"""


@pytest.fixture
def run(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments, **options: run_on(server.url, *arguments, key=ADMIN, **options)


def test_upload_and_infer(run):
    for name, content in {"speller.py": SPELLING, "end.txt": "bye", "in.txt": "a b"}.items():
        Path(name).write_text(content)
    assert "double:1" in run("upload", "speller.py", "--uses", "double", "--data", "end.txt").stdout
    words = ("infer", "speller", "in.txt", "greeting=hello there")
    assert run(*words).stdout.splitlines() == [
        "word: hello there",
        "word: a",
        "word: b",
        "word: bye",
    ]
    assert run(*words, "--json")["outputs"]["word"]["shape"] == [4]
    np.savez("request.npz", x=ROW)
    timed = run(
        "bench", "chain", "--sample=request.npz", "--seconds=0.1", "--concurrency=2", "--json"
    )
    assert timed["results"][0]["failures"] == {}


def test_check_runs_the_code_here_and_its_models_on_the_server(server, run):
    Path("broken.py").write_text("import absent")
    report = run("check", "broken.py", "--json", status=1)
    assert report["findings"][0]["code"] == "pipeline_package_missing"

    Path("chain.py").write_text(f"print('noise'){CHAIN}")
    examples = [example(ROW, [[6, 12, 18, 24]]), example(ROW, ROW)]
    Path("examples.json").write_text(json.dumps(examples))
    words = [
        "check",
        "chain.py",
        "--uses",
        "double,triple:1",
        "--examples",
        "examples.json",
        "--json",
    ]
    command = [sys.executable, "-m", "enginesmith", *words, "--url", server.url, "--key", ADMIN]
    done = subprocess.run(command, capture_output=True, env=server.environment | {"no_proxy": "*"})
    assert done.returncode == 1, done.stderr
    assert json.loads(done.stdout)["error"].startswith(
        "1 of 2 examples did not get the right reply"
    )


def test_apply_uploads_models_first_and_follows_their_changes(server, run):
    Path("whole.py").write_text("async def infer(i, models): return await models['part'](**i)")
    Path("notes.txt").write_text("")
    Path("models.toml").write_text(
        '[models.whole]\nfile = "whole.py"\nuses = ["part"]\ndata = ["notes.txt"]\n'
        '[models.part]\nfile = "part.onnx"'
    )

    def apply(*more):
        steps = run("apply", "models.toml", "--json", *more)["steps"]
        return [(one["model"], one["action"]) for one in steps if one["model"] in ("whole", "part")]

    for factor in (2, 7):
        onnx.save(scale(factor), "part.onnx")
        assert apply() == [("part", "upload"), ("whole", "upload")]
        assert factor_of(server, "whole") == factor
    assert apply() == [("part", "keep"), ("whole", "keep")]
    Path("models.toml").write_text('[models.other]\nfile = "part.onnx"')
    assert apply("--prune", "--dry-run") == [("whole", "delete"), ("part", "delete")]
