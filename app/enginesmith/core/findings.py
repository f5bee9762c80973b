"""What a build learns about a model."""

from dataclasses import dataclass, field
from typing import Literal

from enginesmith.core.fixes import options_in

Severity = Literal["error", "warning", "info"]


@dataclass(frozen=True)
class Finding:
    severity: Severity
    code: str
    message: str
    fix: str | None = None
    node: str | None = None
    repaired: bool = False
    op: str | None = None
    # Where the node lives: its module path in the source model, subgraph or function.
    scope: str | None = None
    input: str | None = None
    # The runtime's own words.
    detail: str | None = None
    # What a rebuild would take to follow the fix. It is always read from `fix`.
    options: dict[str, str] = field(default_factory=dict, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "options", options_in(self.fix or ""))


@dataclass(frozen=True)
class OutputError:
    """How far one output was from the reference, over the cases of one profile."""

    profile: str
    output: str
    max_abs_error: float | None
    relative_error: float | None
    passed: bool


@dataclass(frozen=True)
class Verification:
    """The engine against ONNX Runtime on the upload. `passed` may be None, with a reason."""

    passed: bool | None
    max_abs_error: float | None = None
    tolerance: float | None = None
    reason: str | None = None
    outputs: list[OutputError] = field(default_factory=list)
