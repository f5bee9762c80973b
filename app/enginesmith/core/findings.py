"""What a build learns about a model."""

from dataclasses import dataclass, field
from typing import Any, Literal

from enginesmith.core.fixes import Fix, Part, joined

Severity = Literal["error", "warning", "info"]


@dataclass(frozen=True)
class Finding:
    severity: Severity
    code: str
    message: str
    fix: Fix | str | None = None
    node: str | None = None
    repaired: bool = False
    op: str | None = None
    # Where the node lives: its module path in the source model, subgraph or function.
    scope: str | None = None
    input: str | None = None
    # The runtime's own words.
    detail: str | None = None


@dataclass(frozen=True)
class FindingReply(Finding):
    """A finding with its fix in words, as it is stored and as clients get it."""

    fix: str | None = None
    # The body of a rebuild that follows the fix, if changing options is enough.
    options: dict[str, str] = field(default_factory=dict)
    # The fix in pieces, so that each client can spell its options in its own way.
    fix_parts: list[Part] = field(default_factory=list)

    def __post_init__(self) -> None:
        # During an upgrade, a worker of the earlier release stores only the words.
        if self.fix and not self.fix_parts:
            self.fix_parts.append(self.fix)

    @classmethod
    def of(cls, finding: Finding) -> "FindingReply":
        if isinstance(finding, FindingReply):
            return finding
        fix = joined(finding.fix)
        stated: dict[str, Any] = vars(finding) | {"fix": str(fix) or None}
        return cls(**stated, options=fix.rebuild_options(), fix_parts=list(fix.parts()))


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
    """The engine against ONNX Runtime and the examples. `passed` may be None, with a reason."""

    passed: bool | None
    max_abs_error: float | None = None
    tolerance: float | None = None
    reason: str | None = None
    outputs: list[OutputError] = field(default_factory=list)
    # How many of the upload's examples ran.
    examples: int = 0
    # Examples got their right replies. If not, nothing has checked what surrounds the graph.
    end_to_end: bool = False
