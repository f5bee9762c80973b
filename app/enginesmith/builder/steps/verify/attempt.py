"""One verification of a compiled engine, whose outcome a later compile may replace."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from enginesmith.builder.steps.compile.graph import Compilation
from enginesmith.builder.steps.context import BuildContext
from enginesmith.builder.steps.verify.engine import WrongEngine, verify
from enginesmith.builder.steps.verify.examples import ExampleDiffers
from enginesmith.core.findings import Finding
from enginesmith.doctor.subject import Subject


@dataclass(frozen=True)
class Attempt:
    # For runners to compare with.
    cases: Path | None
    refused: WrongEngine | ExampleDiffers | None
    # They join the build's only if this engine is kept.
    findings: list[Finding]

    @classmethod
    def at_verifying(cls, build: BuildContext, subject: Subject, compiled: Compilation) -> Self:
        noted, cases, refused = len(build.findings), None, None
        try:
            cases = verify(build, subject, compiled.profiles, compiled.parsed.outputs)
        except (WrongEngine, ExampleDiffers) as error:
            build.reporter.log(error.findings[0].message)
            refused = error
        findings, build.findings[noted:] = build.findings[noted:], []
        return cls(cases, refused, findings)
