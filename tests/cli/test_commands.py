"""The client commands, against a real service."""

import hashlib
import json
import socket
import subprocess
import sys

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

from enginesmith.cli import app
from tests.support import models
from tests.support.operations import require_rtx
from tests.support.pictures import COLOURS, colour_classifier, plain
from tests.support.service import Service, unique_name

ROW = "[[1, 2, 3, 4]]"


def run_on(url, *arguments, status=0, key=None):
    environment = {"ENGINESMITH_URL": url, "ENGINESMITH_KEY": key}
    words = [str(argument) for argument in arguments]
    done = CliRunner().invoke(app, words, env=environment, catch_exceptions=False)
    assert done.exit_code == status, done.output
    return json.loads(done.stdout) if "--json" in words and "logs" not in words else done


@pytest.fixture
def run(service, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments, **options: run_on(service.url, *arguments, **options)


def saved(model, path="model.onnx", **options):
    onnx.save(model, path, **options)
    return path


def test_help_imports_nothing_heavy():
    code = "import sys, enginesmith.cli; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "enginesmith.cli.upload" in loaded.split()
    assert not {"numpy", "httpx", "onnx", "fastapi", "sqlalchemy"} & set(loaded.split())


def test_a_model_from_upload_to_deletion(run, tmp_path):
    name = unique_name()
    shapes = ["--minShapes=x:1X4", "--optShapes=x:2x4", "--maxShapes=x:6x4"]
    first = run("upload", saved(models.scale(2.0)), "--name", name, "--fp16", *shapes)
    assert f"{name} version 1 is built" in first.stdout
    assert "[1, 4] to [6, 4]" in first.stdout
    assert "Converting the graph to fp16" in first.stderr
    second = run("upload", saved(models.scale(3.0)), "--name", name, "--json")["build"]

    def factor(model=name):
        return run("infer", model, f"x={ROW}", "--json")["outputs"]["y"]["data"][0][0]

    assert (factor(), factor(f"{name}:1")) == (3, 2)
    assert name in [model["name"] for model in run("models", "--json")["items"]]
    assert [build["version"] for build in run("builds", name, "--json")["items"]] == [2, 1]
    assert run("builds", second["id"][:10].upper(), "--json")["id"] == second["id"]
    assert len(run("builds", "--limit", 1, "--state", "Succeeded").stdout.splitlines()) == 2
    last = run("logs", "-f", name, "--json").stdout.splitlines()[-1]
    assert json.loads(last)["line"].endswith("Succeeded.")

    assert run("download", name, "--json")["path"] == f"{name}-2.onnx"
    engine = (tmp_path / f"{name}-2.onnx").read_bytes()
    assert hashlib.sha256(engine).hexdigest() == second["engine"]["sha256"]
    assert "--force" in run("download", name, "--onnx", status=2).stderr

    run("rollback", name)
    assert factor() == 2
    assert run("models", name).stdout.splitlines()[1].split()[:2] == [f"{name}:1", "pinned"]
    assert run("rollback", name, "--json", status=1)["code"] == "no_earlier_version"
    assert run("rollback", name, "--latest", "--json")["live_version"] == 2
    assert run("cancel", name, "--json", status=1)["code"] == "build_ended"

    assert "--yes" in run("delete", name, status=2).stderr
    run("delete", f"{name}:2", "--yes")
    assert factor() == 2
    run("delete", name, "--yes")
    assert run("models", name, "--json", status=4)["code"] == "unknown_model"


def test_weights_labels_and_pictures(run, tmp_path):
    model, name = colour_classifier(), unique_name()
    weights = model.graph.initializer[0]
    weights.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weights), "w"))
    path = saved(model, f"{name}.onnx", save_as_external_data=True, size_threshold=0)
    (tmp_path / "labels.txt").write_text(COLOURS.replace("red", "[bold]red\x1b[2J :smile:"))
    (tmp_path / "image.json").write_text('{"preset": "imagenet"}\r\n', encoding="utf-8-sig")
    run("upload", path, "--image", "@image.json", "--labels", "labels.txt")
    (tmp_path / "ciel d'été=1.png").write_bytes(plain("blue"))
    (tmp_path / "rose.png").write_bytes(plain("red"))
    shown = run("infer", name, "ciel d'été=1.png", "rose.png", "--top-k", 1).stdout
    sky, rose = (line.strip() for line in shown.splitlines()[2:])
    assert (sky[:16], sky[-4:]) == ("ciel d'été=1.png", "blue")
    assert rose.endswith("[bold]red [2J :smile:")


def test_each_form_of_input(run, service, tmp_path):
    name = service.deploy(models.masked_sum())["model"]
    x, mask = np.float32([[1, 2, 4]]), np.int64([[1, 0, 1]])
    np.save("x.npy", x)
    np.savez("both.npz", x=x, mask=mask)
    both = json.dumps({"x": x.tolist(), "mask": mask.tolist()})
    (tmp_path / "both.json").write_text(both, encoding="utf-8-sig")
    for inputs in (["both.npz"], ["both.json"], [both], ["x=@x.npy", "mask=[[1, 0, 1]]"]):
        assert run("infer", name, *inputs, "--outputs", "total").stdout.endswith("[[10.]]\n")
    run("infer", name, "both.npz", "-o", "out.npz")
    with np.load("out.npz") as outputs:
        assert outputs["y"].tolist() == [[2, 4, 8]]
    assert "x=FILE mask=FILE" in run("infer", name, "x.npy", status=2).stderr
    assert "neither a file nor JSON" in run("infer", name, "x=lost.npy", status=2).stderr
    assert run("infer", name, "x=x.npy", "--json", status=2)["code"] == "missing_input"


def test_a_failed_build_shows_its_findings_as_text(run):
    model, name = models.scale(), unique_name()
    model.graph.input[0].name = model.graph.node[0].input[0] = "[/red]\x1b]0;x\x07"
    done = run("upload", saved(model), "--name", name, "--shapes", "y:1x4", status=1)
    assert "error: unknown_input" in done.stdout
    for shown in (done.stdout, done.stderr, run("logs", "-f", name, status=1).stdout):
        assert "'[/red] ]0;x '" in shown


def test_a_fix_and_an_error_name_their_options_as_flags(run):
    name = unique_name()
    done = run("upload", saved(models.scale(shape="1, 4")), "--name", name)
    assert "free it with --dynamic-batch." in done.stdout
    assert (
        "Upload a version or queue a build with --stage."
        in run("canary", f"{name}:1", status=1).stderr
    )


def test_keys_and_a_queued_build(tmp_path):
    with Service(tmp_path, "--no-builder", admin_keys="admin", infer_keys="infer") as service:
        url, path = service.url.removeprefix("http://") + "/", tmp_path / "m.onnx"
        saved(models.scale(), path)
        assert "ENGINESMITH_KEY" in run_on(url, "models", status=5).stderr
        assert run_on(url, "upload", path, "--json", key="infer", status=5)["code"] == "forbidden"
        reply = run_on(url, "upload", path, "--no-wait", "--json", key="admin")
        assert reply["build"]["state"] == "queued"
        assert "Waiting for a worker" in run_on(url, "builds", "--key", "admin").stdout
        assert run_on(url, "cancel", "m", "--json", key="admin")["state"] == "cancelled"
        assert "m:1" in run_on(url, "models", key="infer").stdout


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["models"], 3, "Cannot reach the server at http://127.0.0.1:"),
        (["upload", __file__], 3, "Cannot reach"),
        (["logs", "-f", "m"], 3, "Cannot reach"),
        (["upload", __file__, "--dims", "batch"], 2, "Option 'dims'"),
        (["upload", __file__, "--int8"], 2, "sample"),
        (["upload", __file__, "--name", "a b"], 2, "not valid"),
        (["upload", __file__, "--profiles", "@lost.json"], 2, "lost.json: No such file"),
        (["delete", "m/versions/1", "--yes"], 2, "not a name"),
        (["models", "--url", "ftp://"], 2, "not an address"),
    ],
)
def test_trouble_is_one_line(arguments, status, words):
    with socket.socket() as closed:  # Bound, so that nothing else can answer on its port.
        closed.bind(("127.0.0.1", 0))
        url = f"http://user:secret@127.0.0.1:{closed.getsockname()[1]}"
        done = run_on(url, *arguments, status=status)
    (line,) = done.stderr.splitlines()
    assert words in line
    assert "secret" not in line
    assert not done.stdout


def test_rollback_passes_over_a_version_that_cannot_run(service, run):
    require_rtx()
    name = service.deploy(models.scale(2))["model"]
    service.deploy(models.scale(31), name=name, backend="tensorrt")
    service.deploy(models.scale(4), name=name)
    assert run("rollback", name, "--json")["live_version"] == 1
    assert "version 1 is pinned" in run("upload", saved(models.scale(5)), "--name", name).stderr
    warning = " ".join(run("rollback", f"{name}:2").stderr.split())
    assert "cannot run" in warning
    assert "Or build it with --backend onnxruntime." in warning


def test_the_undo_of_a_rollback_returns_to_what_was_live(service, run):
    name = unique_name()
    for _ in range(3):
        service.deploy(models.scale(), name=name)
    said = [run("rollback", name).stdout for _ in range(2)]
    undos = [one.partition("Undo: enginesmith ")[2].split() for one in reversed(said)]
    assert [run(*undo, "--json")["live_version"] for undo in undos] == [2, 3]


def test_delete_first_says_which_version_will_answer(service, run):
    name = unique_name()
    for _ in range(5):
        service.deploy(models.scale(), name=name)
    run("rollback", f"{name}:2")
    assert "The pin moves to version 1" in run("delete", f"{name}:2", status=2).stderr
    run("delete", f"{name}:2", "--yes")
    assert "the newer version 5 will answer" in run("delete", f"{name}:1", "--yes").stderr
    assert run("delete", f"{name}:3", "--yes").stderr == ""
    assert "Version 4 will answer" in run("delete", f"{name}:5", "--yes").stderr
    assert "No other version" in run("delete", f"{name}:4", "--yes").stderr
