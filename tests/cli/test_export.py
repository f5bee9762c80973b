"""Exports by the command line. A stand-in plays the library, so that these need no PyTorch."""

import json
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from enginesmith.cli.exits import Failure
from enginesmith.cli.flags import BuildFlags
from enginesmith.cli.published import ExportFlags, open_source
from enginesmith.tasks.exporting import LibraryModel, example
from tests.cli.test_commands import run_on
from tests.cli.test_published import EMBEDDER, write
from tests.support import text
from tests.support.service import unique_name


def modules(*kinds):
    types = (f"sentence_transformers.models.{kind}" for kind in kinds)
    return [{"path": f"{n}_{kinds[n]}", "type": kind} for n, kind in enumerate(types)]


BOTH = EMBEDDER | {"model.safetensors": b"weights"}
BOTH["modules.json"] = modules("Transformer", "Pooling", "Normalize")
WEIGHTS = {name: file for name, file in BOTH.items() if not name.endswith(".onnx")}
TEXTS = ["a cat", "the big dog"]


class FirstToken(LibraryModel):
    """The library of EMBEDDER."""

    task, overridden_by = "embed", ("pooling",)

    def graph(self):
        return text.encoder()

    def save_settings(self, folder):
        (folder / "tokenizer.json").write_bytes(text.tokenizer_json())

    def examples(self, model, options):
        vectors = np.array([text.states(text.encoding(one).ids)[0] for one in TEXTS])
        yield example({"text": TEXTS}, "embedding", text.unit(vectors))


def install_extra(monkeypatch, is_installed):
    for module in ("files", "settings"):
        monkeypatch.setattr(f"enginesmith.cli.published.{module}.can_export", lambda: is_installed)


@pytest.fixture
def library(monkeypatch, tmp_path):
    """Notes the files that the library was offered at each load, and each export."""
    seen = SimpleNamespace(loads=[], exports=[], error=None)

    def load(checkpoint):
        paths = filter(lambda path: path.is_file(), checkpoint.folder.rglob("*"))
        seen.loads.append({str(path.relative_to(checkpoint.folder)) for path in paths})
        if seen.error:
            raise seen.error
        return FirstToken()

    def write_onnx(graph, path):
        seen.exports.append(onnx.save(graph, path))

    pytorch = SimpleNamespace(quiet_inference=nullcontext, write_onnx=write_onnx)
    monkeypatch.setitem(sys.modules, "enginesmith.cli.published.pytorch", pytorch)
    monkeypatch.setattr("enginesmith.cli.published.library.load_in_library", load)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    install_extra(monkeypatch, True)
    return seen


def opened(folder, files, onnx="", build=None, **flags):
    place = str(write(folder / "m", files))
    with open_source(place, onnx, BuildFlags(**build or {}), ExportFlags(**flags)) as source:
        return source


def test_apply_exports_once_and_again_for_new_weights(library, service, tmp_path):
    name, manifest = unique_name(), tmp_path / "models.toml"
    write(tmp_path / "m", WEIGHTS | {"tokenizer.json": None})
    manifest.write_text(f'[models.{name}]\nfile = "m"\ntrust-pickle = false')

    def action():
        steps = run_on(service.url, "apply", manifest, "--json")["steps"]
        return next(step["action"] for step in steps if step["model"] == name)

    assert [action(), action()] == ["upload", "keep"]
    assert (len(library.loads), len(library.exports)) == (1, 1)
    (version,) = service.http.get(f"/models/{name}").json()["versions"]
    assert version["examples"]["sha256"]

    write(tmp_path / "m", {"model.safetensors": b"trained"})
    run_on(service.url, "apply", manifest, "--dry-run")
    assert len(library.exports) == 2
    assert len(list((tmp_path / "cache").rglob("model.onnx"))) == 1


def test_the_library_guards_a_published_graph(library, service, tmp_path):
    misread = BOTH | {"1_Pooling/config.json": {"pooling_mode": "mean"}}
    folder = write(tmp_path / unique_name(), misread)
    reply = run_on(service.url, "upload", folder, "--json", status=1)
    assert "example_differs" in [finding["code"] for finding in reply["build"]["findings"]]
    assert not library.exports


def test_a_graph_that_lacks_a_module_is_exported_unless_it_was_named(library, tmp_path):
    files = BOTH | {"modules.json": modules("Transformer", "Pooling", "Dense")}
    with pytest.raises(Failure, match="Add --export in place of --onnx"):
        opened(tmp_path, files, onnx="onnx/model.onnx")
    assert not library.exports
    # The stand-in's export lacks the module too.
    with pytest.raises(Failure, match=r"which model\.onnx lacks"):
        opened(tmp_path, files)
    assert len(library.exports) == 1


def test_flags_win_over_the_librarys_answers(library, tmp_path, capsys):
    assert json.loads(opened(tmp_path, WEIGHTS).build.examples.read_text())[0]["reply"]
    assert opened(tmp_path, WEIGHTS, build={"pooling": "last"}).build.examples is None
    assert "--pooling departs from" in capsys.readouterr().err
    own = write(tmp_path, {"own.txt": b"a cat"}) / "own.txt"
    assert opened(tmp_path, WEIGHTS, build={"examples": own}).build.examples == own


def test_a_failing_library_stops_an_export_but_no_published_graph(library, tmp_path, capsys):
    library.error = RuntimeError("no such layer\n\nA page of advice.")
    with pytest.raises(Failure, match=r"failed with RuntimeError: no such layer\. Try"):
        opened(tmp_path, BOTH, export=True)
    assert opened(tmp_path, BOTH).build.examples is None
    assert "no such layer" in capsys.readouterr().err


UNSAFE = {"own.py": b"", "pytorch_model.bin": b"", "training_args.bin": b"", "optimizer.pt": b""}
OWN_CLASS = {"config.json": {"auto_map": {"AutoModel": "own.Model"}}}
OWN_MODULE = {"modules.json": [*modules("Transformer"), {"path": "", "type": "own.Normalize"}]}


@pytest.mark.parametrize(
    ("changes", "flag", "offered"),
    [
        ({"checkpoint-5/model.safetensors": b""}, None, set()),
        (OWN_CLASS, "trust_remote_code", {"own.py"}),
        (OWN_MODULE, "trust_remote_code", {"own.py"}),
        ({"model.safetensors": None}, "trust_pickle", {"pytorch_model.bin"}),
        ({"1_Pooling/pytorch_model.bin": b""}, "trust_pickle", {"1_Pooling/pytorch_model.bin"}),
    ],
)
def test_code_and_pickles_reach_a_library_only_if_trusted(
    library, tmp_path, changes, flag, offered
):
    files = WEIGHTS | UNSAFE | changes
    if flag:
        with pytest.raises(Failure, match=f"add --{flag.replace('_', '-')}"):
            opened(tmp_path, files)
        assert not library.loads
    opened(tmp_path, files, **{flag: True} if flag else {})
    assert library.loads[0] - WEIGHTS.keys() == offered


TWO = {"config.json": {"text_config": {}, "vision_config": {}}, "modules.json": None}


@pytest.mark.parametrize(
    ("changes", "flags", "cause"),
    [
        (TWO, {}, "--tower text and --tower image"),
        (TWO, {"tower": "sound"}, "--tower text and --tower image"),
        ({}, {"tower": "text"}, "This has one"),
        ({}, {"export": True, "onnx": "a.onnx"}, "--onnx names a published graph"),
        ({"model.safetensors": b"version https://git-lfs.github.com/spec/v1"}, {}, "git lfs pull"),
        ({"model.safetensors": None}, {}, "config.json and model.safetensors"),
        ({"modules.json": [1]}, {}, "unusual form"),
    ],
)
def test_what_cannot_be_exported_is_explained(library, tmp_path, changes, flags, cause):
    with pytest.raises(Failure, match=cause):
        opened(tmp_path, WEIGHTS | changes, **flags)


def test_each_tower_has_a_name_of_its_own(library, tmp_path):
    assert opened(tmp_path, WEIGHTS | TWO, tower=" Text").name == "m-text"


def test_without_the_extra_its_installation_is_told(monkeypatch, tmp_path, capsys):
    install_extra(monkeypatch, False)
    with pytest.raises(Failure, match=r"pip install 'enginesmith\[export\]'$"):
        opened(tmp_path, WEIGHTS)
    assert opened(tmp_path, BOTH).build.examples is None
    assert "enginesmith[export]" in capsys.readouterr().err
