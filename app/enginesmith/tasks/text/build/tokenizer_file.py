"""The `tokenizer` upload, as its check and its build read it."""

from pathlib import Path

from enginesmith.core.errors import ServiceError
from enginesmith.core.findings import Finding
from enginesmith.doctor.refusal import Refusal
from enginesmith.tasks.text.tokenizer import Tokenizer


def read_tokenizer(path: Path) -> Tokenizer:
    try:
        return Tokenizer(path)
    except ServiceError as error:
        raise Refusal(Finding("error", error.code, error.message)) from None
