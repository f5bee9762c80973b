"""Runs a version's examples on its engine, in its build or at the engine's first load."""

import asyncio
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from enginesmith.answering.local import LocalModel
from enginesmith.backends.interface import Engine, RunError
from enginesmith.backends.messages import without_noise
from enginesmith.core.errors import ServiceError
from enginesmith.core.findings import Verification
from enginesmith.core.signature import Signature
from enginesmith.examples.file import read_examples
from enginesmith.examples.judge import Judge
from enginesmith.verification.cases import Case, read_cases
from enginesmith.verification.comparison import Comparer

# Their places in the file of a build's cases.
_EXAMPLES, _FILES = "examples.json", "files"
_MOST_SHOWN = 3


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
        instability = {
            name: max(case.instability.get(name, 0) for case in cases)
            for name in {name for case in cases for name in case.instability}
        }
        task, rules = model.server.comparer, comparer.rules
        judge = Judge(comparer.tolerance, task, rules, comparer.scales, instability)
        count, with_replies, flaws = asyncio.run(self._run(model, engine, judge))
        result = replace(of_graph, tolerance=comparer.tolerance, examples=count)
        if flaws:
            opening = f"{len(flaws)} of {count} examples did not get the right reply."
            return replace(result, passed=False, reason=" ".join([opening, *flaws[:_MOST_SHOWN]]))
        if not with_replies or any(rule.kind == "random" for rule in rules.values()):
            return result
        return replace(result, passed=True, reason=None, end_to_end=True)

    def keep_with(self, cases: Path) -> None:
        """Adds all that `verify_kept_examples` needs to the file of a build's cases."""
        with zipfile.ZipFile(cases, "a") as archive:
            archive.write(self.examples, _EXAMPLES)
            for sha256, path in self.files.items():
                archive.write(path, f"{_FILES}/{sha256}")

    async def _run(
        self, model: LocalModel, engine: Engine, judge: Judge
    ) -> tuple[int, int, list[str]]:
        """Returns the number of examples, of those that state values, and each one's flaw."""
        number, with_replies, flaws = 0, 0, []
        for number, example in enumerate(read_examples(self.examples), 1):
            with_replies += judge.has_values(example)
            try:
                reply = await model.reply(engine, example.request)
            except (ServiceError, RunError) as error:
                flaws.append(f"{example.title(number)} is refused: {without_noise(str(error))}")
            else:
                if difference := judge.difference(example, reply):
                    flaws.append(f"{example.title(number)}: {difference}.")
        return number, with_replies, flaws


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
