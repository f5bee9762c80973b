"""Texts as people give them to `infer`."""

import codecs
import io

import pytest

from enginesmith.cli.exits import Failure
from enginesmith.cli.texts import read_texts
from enginesmith.core.lines import split_lines


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("rows.csv", "cat"):
        (tmp_path / name).write_text("a\n\nb\n")


def read(monkeypatch, argument, piped=b""):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(piped), errors="surrogateescape"))
    return list(read_texts([argument]))


@pytest.mark.parametrize(
    ("argument", "right"),
    [
        ("-", ["a cat", "", "猫\ra dog"]),
        ("", [""]),
        ("@home", ["@home"]),
        ("see notes.txt", ["see notes.txt"]),
        ("text=notes.txt", ["notes.txt"]),
        ("text=[1] a note", ["[1] a note"]),
        ('text="Yes," I said', ['"Yes," I said']),
        ('text=["a", ["b", "c"]]', ["a", ["b", "c"]]),
        ('["a", "b"]', ["a", "b"]),
        ("[1] a note", ["[1] a note"]),
        ("@rows.csv", ["a", "", "b"]),
        ("text=@rows.csv", ["a", "", "b"]),
        ("text=rows.csv", ["rows.csv"]),
        ("text=@home", ["@home"]),
        ('text="@jo.doe"', ["@jo.doe"]),
        ("cat", ["cat"]),
    ],
)
def test_texts_are_read(monkeypatch, argument, right):
    assert read(monkeypatch, argument, "\ufeffa cat\r\n\r\n猫\ra dog".encode()) == right


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("-", "not UTF-8"),
        ("@missing.txt", "no file missing.txt"),
        ("data/missing.TXT", "no file data/missing.TXT"),
        ("@missing.csv", "no file missing.csv"),
        ("rows.csv", "Write @rows.csv"),
        ("['a', 'b']", "no JSON list"),
        ("text=['a', 'b']", "no JSON list"),
        ('text=[["a", "b"]', "no JSON list"),
    ],
)
def test_a_slip_is_not_embedded_as_a_text(monkeypatch, argument, cause):
    with pytest.raises(Failure, match=cause):
        read(monkeypatch, argument, "a cat".encode("utf-16"))


@pytest.mark.parametrize("content", ["a\r\n\r\n\ufeffb\nc\rd", "a\rb\r", "\n\n", "a\n\ufeff", ""])
def test_lines_do_not_depend_on_where_a_block_ends(monkeypatch, content):
    monkeypatch.setattr("enginesmith.cli.texts._BLOCK_BYTES", 1)
    assert read(monkeypatch, "-", content.encode()) == split_lines(content.encode())


@pytest.mark.parametrize("block_bytes", [1, 7, 2**20])
@pytest.mark.parametrize("ending", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("number", [1, 3, 5])
def test_a_line_in_another_encoding_is_named(monkeypatch, block_bytes, ending, number):
    monkeypatch.setattr("enginesmith.cli.texts._BLOCK_BYTES", block_bytes)
    lines = ["猫".encode(), b"", b"a", b"", b"b"]
    lines[number - 1] = "café".encode("cp1252")
    with pytest.raises(Failure, match=f"Line {number} of standard input is not UTF-8"):
        read(monkeypatch, "-", codecs.BOM_UTF8 + ending.join(lines))
