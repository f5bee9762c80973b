"""Saves a build's file, whole or not at all."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

import httpx

from enginesmith.client.connection import Unreachable


def destination(response: httpx.Response, wanted: Path) -> Path:
    """In a folder, the file takes the name that the server offers."""
    if not wanted.is_dir():
        return wanted
    match = re.search(r'filename="(\w[\w.-]*)"', response.headers.get("content-disposition", ""))
    return wanted / (match[1] if match else "model.engine")


def save(response: httpx.Response, chunks: Iterable[bytes], path: Path) -> str:
    """Returns its SHA-256, which was checked against the server's."""
    partial, digest = path.with_name(f"{path.name}.part"), hashlib.sha256()
    try:
        with partial.open("wb") as file:
            for chunk in chunks:
                file.write(chunk)
                digest.update(chunk)
        stated = re.search("[0-9a-f]{64}", response.headers.get("etag", ""))
        if stated and stated[0] != digest.hexdigest():
            raise Unreachable("The download is damaged. Try again.", "damaged")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return digest.hexdigest()
