"""Reads files in which a line's number gives it its meaning, such as labels and lists of texts."""


def split_lines(content: bytes) -> list[str]:
    """Gives each line of UTF-8 text, blank ones too, without the spaces at its ends.

    Lines are numbered as `sed` numbers them. `str.splitlines` would also break one at a form feed,
    a stray carriage return or U+2028, and so move all that follow.
    """
    text = content.decode("utf-8-sig")
    ending = "\n" if "\n" in text else "\r"
    lines = text.removesuffix(ending).split(ending) if text else []
    # Files that were joined with `cat` each bring their byte order mark.
    return [line.removeprefix("\ufeff").strip() for line in lines]


def undecodable_line(error: UnicodeDecodeError) -> int:
    """Returns the number of the line that could not be decoded, as `split_lines` counts from 1."""
    ending = b"\n" if b"\n" in error.object else b"\r"
    return error.object.count(ending, 0, error.start) + 1
