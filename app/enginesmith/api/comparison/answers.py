"""Adds up how far apart two builds' answers are, for `compare` and for shadows."""

import numpy as np
from pydantic import BaseModel, Field

from enginesmith.core.labels import is_classifier
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import Array, is_float
from enginesmith.tasks.comparing import Leeway, TaskComparer
from enginesmith.tasks.serving import TaskAnswer, TaskRequest

# Two answers agree if their vectors have this cosine, and this share of their classes is the same.
_ALIKE = 0.99
# Other numbers may differ by this share of the largest.
_CLOSE = 0.05


class OutputDifference(BaseModel):
    max_abs_error: float | None = None
    relative_error: float | None = Field(
        default=None, description="As a share of the largest value."
    )
    top_class_agreement: float | None = Field(
        default=None,
        description="The share of scores' last axes whose best class is the same, by its label if "
        "both have labels. Of whole numbers and strings, the share that are equal. Of detections "
        "and the like, the share that both found.",
    )
    cosine: float | None = Field(default=None, description="The mean similarity of rows.")
    min_cosine: float | None = Field(default=None, description="That of the row that differs most.")
    reason: str | None = Field(default=None, description="Why the values cannot be compared.")


class OutputTally:
    def __init__(
        self, old_labels: list[str], new_labels: list[str], batch_axis: int | None
    ) -> None:
        has_labels = bool(old_labels and new_labels)
        self._labels = (np.array(old_labels), np.array(new_labels)) if has_labels else None
        self._batch_axis = batch_axis or 0
        self._errors: list[float] = []
        self._scale = 0.0
        self._agreed = self._judged = 0
        self._cosines: list[float] = []
        self._reason: str | None = None
        self.holds_floats = False

    def add(self, old: Array, new: Array) -> None:
        self.holds_floats = is_float(old.dtype)
        if old.shape != new.shape:
            self._reason = f"Its shape was {list(old.shape)}, and is {list(new.shape)}."
        elif old.dtype.hasobject or new.dtype.hasobject:
            self._count(old.astype(object) == new.astype(object))
        elif old.size:
            self._add_numbers(old.astype(np.float64), new.astype(np.float64), is_float(old.dtype))

    def result(self) -> OutputDifference:
        if self._reason:
            return OutputDifference(reason=self._reason)
        error, cosines = max(self._errors, default=None), self._cosines
        return OutputDifference(
            max_abs_error=error,
            relative_error=error and (error / self._scale if self._scale else None),
            top_class_agreement=self._agreed / self._judged if self._judged else None,
            cosine=round(float(np.mean(cosines)), 9) if cosines else None,
            min_cosine=round(min(cosines), 9) if cosines else None,
        )

    def _add_numbers(self, old: Array, new: Array, are_scores: bool) -> None:
        if not are_scores:
            self._count(old == new)
        elif classes := next((size for size in old.shape[:0:-1] if size > 1), 0):
            self._add_classes(old.reshape(-1, classes), new.reshape(-1, classes))
        finite = np.isfinite(old) & np.isfinite(new)
        if not np.array_equal(old[~finite], new[~finite], equal_nan=True):
            self._reason = "They differ in where they give NaN or an infinity."
            return
        old, new = np.where(finite, old, 0), np.where(finite, new, 0)
        self._errors.append(float(np.abs(old - new).max()))
        self._scale = max(self._scale, float(np.abs(old).max()))
        if are_scores and old.ndim:
            self._add_cosines(self._as_rows(old), self._as_rows(new))

    def _add_classes(self, old: Array, new: Array) -> None:
        ours, theirs = old.argmax(1), new.argmax(1)
        if self._labels and {len(labels) for labels in self._labels} == {old.shape[1]}:
            ours, theirs = self._labels[0][ours], self._labels[1][theirs]
        self._count(ours == theirs)

    def _add_cosines(self, old: Array, new: Array) -> None:
        lengths = np.linalg.norm(old, axis=1) * np.linalg.norm(new, axis=1)
        # A row of zeros has no direction: it is like only another such row.
        cosines = (old == new).all(1).astype(np.float64)
        np.divide((old * new).sum(1), lengths, out=cosines, where=lengths > 0)
        self._cosines += cosines.clip(-1, 1).tolist()

    def _as_rows(self, array: Array) -> Array:
        """Reshapes an output to one vector for each row.

        Single scores, one for each row, are taken as one vector.
        """
        rows = np.moveaxis(array, self._batch_axis, 0)
        return rows.reshape(1 if rows.size == len(rows) else len(rows), -1)

    def _count(self, agrees: Array) -> None:
        self._agreed += int(np.count_nonzero(agrees))
        self._judged += int(np.size(agrees))


class FieldTally:
    """Counts the things that both found, in a field such as `detections`."""

    def __init__(self) -> None:
        self.agreed = self.judged = 0
        self.reason: str | None = None

    def result(self) -> OutputDifference:
        if self.reason:
            return OutputDifference(reason=self.reason)
        share = self.agreed / self.judged if self.judged else None
        return OutputDifference(top_class_agreement=share)


class AnswerTally:
    """Compares what clients would see of two builds' answers, in their task's own way."""

    def __init__(self, old: Signature, new: Signature, task: TaskComparer) -> None:
        self._old, self._new, self._task = old, new, task
        self._specs = {spec.name: spec for spec in old.outputs}
        self._outputs: dict[str, OutputTally] = {}
        self._fields: dict[str, FieldTally] = {}

    def add(self, request: TaskRequest, old: TaskAnswer, new: TaskAnswer) -> None:
        if self._task.has_ordered_tensors and not old.is_interpreted:
            for name in (name for name in old.outputs if name in new.outputs):
                self._of_output(name).add(old.outputs[name], new.outputs[name])
        leeway = Leeway(None, request.parameters, request.top_k)
        for name in (name for name in old.fields if name not in self._task.preparation_fields):
            tally = self._fields.setdefault(name, FieldTally())
            if len(old.fields[name]) != len(new.fields.get(name, ())):
                tally.reason = "The new answer lacks it."
                continue
            for rows in zip(old.fields[name], new.fields[name], strict=True):
                found = self._task.compare_row(*rows, leeway)
                tally.agreed += found.agreed
                tally.judged += found.judged

    def result(self) -> dict[str, OutputDifference]:
        return {name: tally.result() for name, tally in (self._outputs | self._fields).items()}

    def agrees(self) -> bool | None:
        """Tells whether the answers say the same, or returns None if nothing was compared."""
        found = self.result()
        return all(self._is_alike(name, one) for name, one in found.items()) if found else None

    def _of_output(self, name: str) -> OutputTally:
        if name not in self._outputs:
            labels = self._old.labels.get(name, []), self._new.labels.get(name, [])
            spec = self._specs.get(name)
            self._outputs[name] = OutputTally(*labels, spec.batch_axis if spec else None)
        return self._outputs[name]

    def _is_alike(self, name: str, found: OutputDifference) -> bool:
        if found.reason:
            return False
        if name in self._task.vectors:
            return found.min_cosine is None or found.min_cosine >= _ALIKE
        if found.top_class_agreement is not None and self._holds_classes(name):
            return found.top_class_agreement >= _ALIKE
        return not found.max_abs_error or (found.relative_error or 1) <= _CLOSE

    def _holds_classes(self, name: str) -> bool:
        """Tells whether an output scores classes.

        With no labels and no task, a row of floats may as well be measurements.
        """
        if self._old.pipeline and name in self._outputs:
            return not self._outputs[name].holds_floats
        spec = self._specs.get(name)
        if spec is None or not is_float(spec.dtype) or name in self._old.labels:
            return True
        return self._old.family is not None and is_classifier([spec])
