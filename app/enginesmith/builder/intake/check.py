"""The checks that an upload passes before anything is stored."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import asdict, dataclass, field
from pathlib import Path

from enginesmith.core.errors import InvalidInput
from enginesmith.core.findings import Finding, FindingReply
from enginesmith.doctor.graph.file_kinds import check_kind
from enginesmith.doctor.refusal import Refusal, refusal
from enginesmith.system.children import Child, ChildEnded
from enginesmith.system.processes import environment_without_secrets

TIMEOUT_SECONDS = 120


@dataclass(frozen=True)
class UploadedFiles:
    # None for a pipeline, whose build reads it.
    model: Path | None
    data: dict[str, Path]
    sample: Path | None
    same_graph_as: Path | None
    tokenizer: Path | None
    examples: Path | None


@dataclass(frozen=True)
class Verdict:
    locations: dict[str, str] = field(default_factory=dict)
    errors: list[Finding] = field(default_factory=list)


def check_upload(
    model: Path | None,
    data: Mapping[str, Path],
    sample: Path | None = None,
    same_graph_as: Path | None = None,
    tokenizer: Path | None = None,
    examples: Path | None = None,
) -> dict[str, str]:
    """Maps each external-data location of the graph to its key in `data`. Blocks.

    With `same_graph_as`, the model may differ from that one only in its weights' values.
    """
    try:
        if model:
            check_kind(model)
        files = UploadedFiles(model, dict(data), sample, same_graph_as, tokenizer, examples)
        return _parse_in_child(files)
    except Refusal as refused:
        findings = [asdict(FindingReply.of(finding)) for finding in refused.findings]
        raise InvalidInput(str(refused), refused.findings[0].code, findings=findings) from None


def _parse_in_child(upload: UploadedFiles) -> dict[str, str]:
    module = "enginesmith.builder.intake.child"
    with closing(Child(module, upload, Verdict, environment_without_secrets())) as child:
        try:
            verdict: Verdict = child.receive(TIMEOUT_SECONDS)
        except TimeoutError:
            raise unreadable(f"took more than {TIMEOUT_SECONDS} seconds") from None
        except ChildEnded as ended:
            raise unreadable(str(ended)) from None
    if verdict.errors:
        raise Refusal(*verdict.errors)
    return verdict.locations


def unreadable(outcome: str) -> Refusal:
    message = f"The upload could not be read as ONNX: its check {outcome}."
    return refusal(
        "unreadable_model", message, "Check that onnx.load opens it, or export it again."
    )
