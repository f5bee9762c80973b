"""Settings as people type them, refusals at the start, and their page."""

import re
import socket
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

from enginesmith.supervisor.listeners import open_listeners, resolve_address
from enginesmith.system.settings import Settings, SettingsError, load_settings, misspelled_variables
from tests.support.service import PATIENCE, Process

PAGE = Path(__file__).parents[2] / "docs" / "operations.md"


def test_the_page_lists_every_setting_with_its_default():
    rows = dict(re.findall(r"^\| `ENGINESMITH_(\w+)` \| (.*?) \|", PAGE.read_text(), re.MULTILINE))
    assert sorted(rows) == sorted(setting.name.upper() for setting in fields(Settings))
    # A default in backticks is a value. One in words stands for a setting that is not set.
    stated = {f"ENGINESMITH_{n}": text.strip("`") for n, text in rows.items() if text[0] == "`"}
    assert load_settings(stated) == load_settings({})
    unset = [name for name, text in rows.items() if text[0] != "`"]
    assert all(getattr(Settings, name.lower()) in (None, (), "") for name in unset)


def test_values_are_read_as_people_type_them():
    typed = {"PORT": " 9000\r", "NO_AUTH": "True", "LOG_FORMAT": "JSON", "WORKERS": ""}
    typed |= {"ADMIN_KEYS": " One, two ,", "BUILD_GPUS": "0, 2", "HOST": "localhost"}
    settings = load_settings({f"ENGINESMITH_{k}": v for k, v in typed.items()}, host="::1")
    assert (settings.port, settings.no_auth, settings.log_format) == (9000, True, "json")
    assert (settings.admin_keys, settings.build_gpus) == (("One", "two"), (0, 2))
    assert (settings.workers, settings.host) == (None, "::1")
    assert "One" not in repr(settings)


@pytest.mark.parametrize(
    ("name", "value"),
    [("PORT", "70000"), ("MAX_UPLOAD_BYTES", "1G"), ("DRAIN_SECONDS", "inf"), ("CUDA", "cupy")],
)
def test_a_wrong_value_is_refused_by_name(name, value):
    with pytest.raises(SettingsError, match=f"ENGINESMITH_{name}"):
        load_settings({f"ENGINESMITH_{name}": value})


def test_only_near_misses_count_as_misspelled():
    names = ("ADMIN_KEY", "port", "ADMIN_KEYS", "URL", "KEY", "SERVICE_HOST")
    assert misspelled_variables({f"ENGINESMITH_{name}": "1" for name in names}) == {
        "ENGINESMITH_ADMIN_KEY": "ENGINESMITH_ADMIN_KEYS",
        "ENGINESMITH_port": "ENGINESMITH_PORT",
    }


@pytest.mark.parametrize(
    ("given", "meant"), [("ADMIN_KEY", "ADMIN_KEYS"), ("DATABASE_URI", "DATABASE_URL")]
)
def test_a_misspelled_key_or_place_stops_the_start(tmp_path, given, meant):
    with Process(tmp_path, "serve", "--port", "0", **{given: "hunter2"}) as serve:
        assert serve.process.wait(PATIENCE) == 2
    assert f"Rename it to ENGINESMITH_{meant}" in serve.log
    assert "hunter2" not in serve.log
    assert not serve.data_dir.exists()


def test_a_public_address_needs_a_key_or_no_auth(tmp_path):
    command = [sys.executable, "-m", "enginesmith", "serve", "--host", "0.0.0.0", "--port", "0"]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert ended.returncode == 2
    assert "ENGINESMITH_ADMIN_KEYS" in ended.stderr
    assert "--no-auth" in ended.stderr
    assert list(tmp_path.iterdir()) == []
    for leave in ({"admin_keys": ("k",)}, {"infer_keys": ("k",)}, {"no_auth": True}):
        assert resolve_address(Settings(host="0.0.0.0", **leave))[1] == ("0.0.0.0", 8000)


def test_a_second_service_cannot_share_the_port():
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as first:
        settings = Settings(port=first.getsockname()[1])
        with pytest.raises(SettingsError, match="another --port"):
            open_listeners(settings, 2)
