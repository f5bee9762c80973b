"""How a step says that a model cannot be built."""

from collections.abc import Iterable

from enginesmith.core.findings import Finding
from enginesmith.core.fixes import Fix

_LISTED = 8
_SUMMARIZED = 5


class Refusal(Exception):
    def __init__(self, *findings: Finding) -> None:
        super().__init__(summarize(findings))
        self.findings = list(findings)


def refusal(code: str, message: str, fix: Fix | str, *, input: str | None = None) -> Refusal:
    return Refusal(Finding("error", code, message, fix, input=input))


def summarize(findings: Iterable[Finding]) -> str:
    """Writes the errors and their fixes as one text."""
    errors = [finding for finding in findings if finding.severity == "error"]
    shown = errors[:_SUMMARIZED]
    parts = [str(part) for error in shown for part in (error.message, error.fix) if part]
    if len(errors) > len(shown):
        parts.append(f"The findings hold {len(errors) - len(shown)} more errors.")
    return " ".join(dict.fromkeys(parts))


def listed(names: Iterable[str]) -> str:
    quoted = [f"'{name[:200]}'" for name in names]
    rest = f" and {len(quoted) - _LISTED} more" if len(quoted) > _LISTED else ""
    return ", ".join(quoted[:_LISTED]) + rest or "none"
