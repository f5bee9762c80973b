"""Line N of a file is item N of what is read from it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from enginesmith.cli.exits import Failure
from enginesmith.cli.flags import read_text
from enginesmith.client.examples import examples_json
from enginesmith.core.errors import InvalidInput
from enginesmith.core.labels import read_labels
from enginesmith.core.lines import split_lines

lines = st.lists(st.sampled_from(["", "a cat", "猫", "a\x0b\x0c\x1c\x85\u2028\u2029b"]), max_size=5)


@given(lines, st.sampled_from(["\n", "\r\n", "\r", " \n"]), st.sampled_from(["", "\ufeff"]))
def test_each_line_keeps_its_place(lines, ending, mark):
    content = mark + "".join(line + ending for line in lines)
    assert split_lines(content.encode()) == lines
    assert split_lines(f"{content}last".encode()) == [*lines, "last"]


@pytest.mark.parametrize(
    ("content", "labels"),
    [
        ("\nred\n\nblue\n\n \n", ["", "red", "", "blue"]),
        ("red\r\r\ndark\rblue\r\r\n", ["red", "dark\rblue"]),
        ("\ufeffred\n\ufeffblue", ["red", "blue"]),
    ],
)
def test_each_label_keeps_its_index(tmp_path, content, labels):
    (tmp_path / "labels.txt").write_bytes(content.encode())
    assert read_labels(tmp_path / "labels.txt") == labels


@pytest.mark.parametrize("read", [read_labels, read_text, lambda path: examples_json(path, path)])
def test_a_line_in_another_encoding_is_named(tmp_path, read):
    (tmp_path / "names.txt").write_bytes("tea\r\n\r\ncafé\r\nmilk\r\n".encode("cp1252"))
    with pytest.raises((InvalidInput, Failure), match=r"[Ll]ine 3\b"):
        read(tmp_path / "names.txt")
