"""What every process knows about a pipeline: a Python file that is served as a model."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from enginesmith.core.tensors import DTYPES, FREE, Shape, TensorSpec, fits

# The uploaded file's name wherever it runs. Its data files lie beside it.
CODE_FILE = "pipeline.py"
# The kinds of input that are no tensors: one file's bytes, and a list of those.
FILE, FILES = "FILE", "FILES"
# As a share of an output's largest value. It is what an fp32 engine of TensorRT is allowed.
EXAMPLES_TOLERANCE = 0.01

_DECLARATION = re.compile(r"(\w+)(?:\[((?:(?:-1|\d{1,10}),?)*)\])?(\??)", re.ASCII)


@dataclass(frozen=True)
class Declaration:
    """One entry of a pipeline's INPUTS or OUTPUTS."""

    # A datatype, FILE or FILES.
    kind: str
    # None takes any shape.
    shape: Shape | None = None
    optional: bool = False

    @classmethod
    def parse(cls, text: str) -> "Declaration":
        """Reads text such as "FP32[-1,3]" or "FILE?". Raises ValueError."""
        found = _DECLARATION.fullmatch(text.upper().replace(" ", ""))
        if not found or not (found[1] in DTYPES or (found[1] in (FILE, FILES) and not found[2])):
            raise ValueError(text)
        shape = None if found[2] is None else tuple(map(int, filter(None, found[2].split(","))))
        return cls(found[1], shape, bool(found[3]))

    @property
    def holds_files(self) -> bool:
        return self.kind in (FILE, FILES)

    def takes(self, shape: Shape) -> bool:
        return self.shape is None or fits(shape, self.shape)

    def spec(self, name: str) -> TensorSpec:
        """Describes it as a tensor. The protocols carry files as BYTES."""
        shape = (1,) if self.kind == FILE else (FREE,) if self.shape is None else self.shape
        datatype = "BYTES" if self.holds_files else self.kind
        return TensorSpec(name, datatype, shape, batch_axis=None, optional=self.optional)

    def __str__(self) -> str:
        return self.kind if self.shape is None else f"{self.kind}{list(self.shape)}"


@dataclass(frozen=True)
class Pipeline:
    # The version of each model that it may call.
    uses: dict[str, int]
    # It yields its results.
    streams: bool
    # Each is None if the file does not declare them.
    inputs: dict[str, Declaration] | None = None
    outputs: dict[str, Declaration] | None = None


def specs_of(declared: Mapping[str, Declaration] | None) -> list[TensorSpec]:
    return [one.spec(name) for name, one in (declared or {}).items()]
