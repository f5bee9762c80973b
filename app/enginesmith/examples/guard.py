"""Runs a version's examples on its engine, in its build or at the engine's first load."""

import asyncio
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from enginesmith.answering.local import LocalModel
from enginesmith.backends.interface import Engine
from enginesmith.core.findings import Verification
from enginesmith.core.signature import Signature
from enginesmith.examples.judge import Judge
from enginesmith.examples.verdict import judge_examples
from enginesmith.verification.cases import Case, largest_instability, read_cases
from enginesmith.verification.comparison import Comparer
from enginesmith.verification.new_shapes import CheckedShapes

# Their places in the file of a build's cases.
_EXAMPLES, _FILES = "examples.json", "files"


@dataclass(frozen=True)
class Guard:
    examples: Path
    # By SHA-256: the stored files that the task's server reads, such as a tokenizer.
    files: Mapping[str, Path]

    def fetch(self, sha256: str, size: int) -> Path:
        return self.files[sha256]

    def verify(
        self,
        engine: Engine,
        signature: Signature,
        cases: Sequence[Case],
        comparer: Comparer,
        of_graph: Verification,
    ) -> Verification:
        """Adds the examples' outcome to the verification of the graph on those cases."""
        model = LocalModel(signature, self.fetch, "gpu" if engine.is_on_gpu else "cpu")
        task, rules = model.server.comparer, comparer.rules
        judge = Judge(comparer.tolerance, task, rules, comparer.scales, largest_instability(cases))
        reply_to = partial(model.reply, CheckedShapes(engine, signature, (cases, comparer)))
        return asyncio.run(judge_examples(self.examples, judge, reply_to, of_graph))

    def keep_with(self, cases: Path) -> None:
        """Adds all that `verify_kept_examples` needs to the file of a build's cases."""
        with zipfile.ZipFile(cases, "a") as archive:
            archive.write(self.examples, _EXAMPLES)
            for sha256, path in self.files.items():
                archive.write(path, f"{_FILES}/{sha256}")


def verify_kept_examples(
    engine: Engine, signature: Signature, cases: Path, of_graph: Verification
) -> Verification:
    """Runs the examples that a build with no GPU left with its cases, if there are any."""
    with zipfile.ZipFile(cases) as archive, tempfile.TemporaryDirectory() as folder:
        if _EXAMPLES not in archive.namelist():
            return of_graph
        stored = (name for name in archive.namelist() if name.startswith(f"{_FILES}/"))
        files = {Path(name).name: Path(archive.extract(name, folder)) for name in stored}
        guard = Guard(Path(archive.extract(_EXAMPLES, folder)), files)
        return guard.verify(engine, signature, *read_cases(cases, signature), of_graph)
