"""What an API process and a pipeline's process tell each other.

Large tensors lie in *loans*: blocks of the API process's shared memory, which it keeps until the
pipeline releases them. A pipeline that passes such a tensor on names its place, and copies nothing.
"""

import math

from msgspec import Struct

from enginesmith.core.tensor_bytes import from_bytes, to_bytes
from enginesmith.core.tensors import DATATYPES, DTYPES, Array, Shape


class Inline(Struct, array_like=True, gc=False, tag=0):
    """A tensor that travels in its message."""

    datatype: str
    shape: Shape
    # Decoded as a bytearray, so that the array can be written to.
    data: bytearray

    @classmethod
    def of(cls, array: Array) -> "Inline":
        return cls(DATATYPES[array.dtype], array.shape, to_bytes(array))  # type: ignore[arg-type]

    def array(self) -> Array:
        return from_bytes(self.shape, DTYPES[self.datatype], self.data)


class Shared(Struct, array_like=True, gc=False, tag=1):
    """A tensor in a loan. From the API process, it is a new loan of just its size."""

    datatype: str
    shape: Shape
    loan: int
    # From the API process: in shared memory. From the pipeline: in the loan.
    offset: int


class Files(Struct, array_like=True, gc=False, tag=2):
    files: bytes | list[bytes]


Values = dict[str, Inline | Shared | Files]


class Problem(Struct, array_like=True, gc=False):
    """An error, as a client would get it."""

    status: int
    code: str
    message: str


class Start(Struct, array_like=True, gc=False, tag=0):
    run: int
    inputs: Values
    # Each result is wanted by itself. Otherwise they are joined.
    streams: bool
    # For the log.
    request_id: str | None


class Resume(Struct, array_like=True, gc=False, tag=1):
    """Says that the last result has gone to the client, so that the pipeline may go on."""

    run: int


class Cancel(Struct, array_like=True, gc=False, tag=2):
    """Says that nobody waits for a run. It is answered all the same, with `Ended`."""

    run: int


class Called(Struct, array_like=True, gc=False, tag=3):
    """Answers `CallModel`."""

    question: int
    outputs: Values
    # The task's fields, as a JSON object. Empty if it has none.
    fields: bytes = b""
    # How long it ran, if that was alone and on a GPU. The pipeline may then poll for the next.
    lone_seconds: float = math.inf
    problem: Problem | None = None


class Lent(Struct, array_like=True, gc=False, tag=4):
    """Answers `Borrow`."""

    question: int
    # None if there is no room.
    block: Shared | None


class Farewell(Struct, array_like=True, gc=False, tag=5):
    """Says that no more runs will start. The connection stays open, as its loans hang on it."""


class CallModel(Struct, array_like=True, gc=False, tag=0):
    question: int
    run: int
    model: str
    inputs: Values
    # Further fields of /infer, as a JSON object.
    options: bytes


class CancelCall(Struct, array_like=True, gc=False, tag=1):
    """Says that nobody waits for a call. It is answered all the same."""

    question: int


class Borrow(Struct, array_like=True, gc=False, tag=2):
    question: int
    size: int
    # It is for a later call or result.
    is_spare: bool


class Release(Struct, array_like=True, gc=False, tag=3):
    loan: int


class Yielded(Struct, array_like=True, gc=False, tag=4):
    """Brings one result of a stream. The pipeline then waits for `Resume`."""

    run: int
    outputs: Values


class Ended(Struct, array_like=True, gc=False, tag=5):
    run: int
    # None after a stream, and with a problem.
    outputs: Values | None = None
    problem: Problem | None = None


# One message holds all that one turn of its sender's loop has brought about.
ToPipeline = list[Start | Resume | Cancel | Called | Lent | Farewell]
FromPipeline = list[CallModel | CancelCall | Borrow | Release | Yielded | Ended]
