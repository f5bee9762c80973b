"""Exports with the real libraries. CI has no PyTorch, so these run only with the extra `export`."""

import shutil

import pytest

from enginesmith.cli.flags import BuildFlags
from enginesmith.cli.published import open_source
from enginesmith.cli.published.files import can_export

pytestmark = pytest.mark.skipif(not can_export(), reason="needs the extra 'export'")


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.mark.parametrize("name", ["st-dense", "text-entities", "timm-squash", "clip-text", "yolos"])
def test_a_model_gives_its_librarys_answers(service, tmp_path, name):
    from benchmarks.sweeps.libraries.trial import attempt

    record = attempt(name, tmp_path, service.url, [])
    assert record["outcome"] == "right", record


def test_an_export_repeats_itself_with_no_cache(tmp_path):
    from benchmarks.sweeps.libraries.trial import CASES, prepare

    def exported(folder):
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
        with open_source(str(folder), "", BuildFlags()) as source:
            return [
                path.read_bytes() for path in (source.model, *source.build.form_files().values())
            ]

    folder, _ = prepare(CASES["st-dense"], tmp_path)
    assert exported(folder) == exported(shutil.copytree(folder, tmp_path / "elsewhere"))
