"""Texts as people give them to `infer`."""

import io

import pytest

from enginesmith.cli.exits import Failure
from enginesmith.cli.texts import read_texts


def read(monkeypatch, argument, piped=b""):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(piped), errors="surrogateescape"))
    return read_texts([argument])


@pytest.mark.parametrize(
    ("argument", "right"),
    [
        ("-", ["a cat", "猫", "a dog"]),
        ("", [""]),
        ("@home", ["@home"]),
        ("see notes.txt", ["see notes.txt"]),
        ("text=notes.txt", ["notes.txt"]),
        ("text=[1] a note", ["[1] a note"]),
        ('text="Yes," I said', ['"Yes," I said']),
        ('text=["a", ["b", "c"]]', ["a", ["b", "c"]]),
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
        ("text=['a', 'b']", "no JSON list"),
        ('text=[["a", "b"]', "no JSON list"),
    ],
)
def test_a_slip_is_not_embedded_as_a_text(monkeypatch, argument, cause):
    with pytest.raises(Failure, match=cause):
        read(monkeypatch, argument, "a cat".encode("utf-16"))
