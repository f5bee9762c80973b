"""Installs of the package, run away from the checkout. They borrow this Python's dependencies."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support import models
from tests.support.programs import ROOT
from tests.support.service import Service, output

OFFLINE = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]


def run(*command, folder):
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.strip()


def files_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder) for path in files if "__pycache__" not in path.parts}


def as_wheel(source):
    """By way of the source archive, as a release is made."""
    run(sys.executable, "-m", "hatchling", "build", "--target=sdist", folder=source)
    (archive,) = source.glob("dist/*.tar.gz")
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--no-cache-dir", archive, folder=source)
    (wheel,) = source.glob("*.whl")
    return wheel


def as_repository(source):
    author = ["-c", "user.name=tests", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], [*author, "commit", "--message=Test"]):
        run("git", *arguments, folder=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [as_wheel, as_repository])
def test_an_install_runs_from_any_folder(package, tmp_path, monkeypatch):
    source, home, elsewhere = tmp_path / "source", tmp_path / "venv", tmp_path / "else where"
    for name in ("app", "migrations"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    expected = files_in(source / "app" / "enginesmith")
    expected |= {"migrations" / path for path in files_in(source / "migrations")}

    venv.create(home, symlinks=True)
    python, (site,) = home / "bin" / "python", home.glob("lib/*/site-packages")
    # The .pth files in a folder that is added like this are not read, so the checkout stays out.
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    monkeypatch.delenv("PYTHONPATH", raising=False)
    install = ["install", *OFFLINE, "--ignore-installed", "--no-cache-dir", package(source)]
    run(python, "-m", "pip", *install, folder=tmp_path)
    shutil.rmtree(source)

    elsewhere.mkdir()
    location = run(python, "-c", "import enginesmith as e; print(e.__file__)", folder=elsewhere)
    assert Path(location).parent == site / "enginesmith"
    assert files_in(site / "enginesmith") == expected
    assert "serve" in run(home / "bin" / "enginesmith", "--help", folder=elsewhere)

    monkeypatch.setattr(sys, "executable", str(python))
    with Service(elsewhere, default_backend="onnxruntime") as service:
        service.deploy(models.scale(2), name="double")
        assert output(service.infer("double", {"x": [[1, 2, 3, 4]]})).tolist() == [[2, 4, 6, 8]]
        page = service.http.get("/", follow_redirects=True)
        assert (page.status_code, page.headers["content-type"][:9]) == (200, "text/html")
