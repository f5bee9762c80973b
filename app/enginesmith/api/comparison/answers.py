"""How far apart two engines' answers are, added up over batches."""

import numpy as np
from pydantic import BaseModel, Field

from enginesmith.core.tensors import Array, is_float


class OutputDifference(BaseModel):
    max_abs_error: float | None = None
    relative_error: float | None = Field(
        default=None, description="As a share of the largest value."
    )
    top_class_agreement: float | None = Field(
        default=None,
        description="The share of scores' last axes whose best class is the same, by its label if "
        "both have labels. Of whole numbers and strings, the share that are equal.",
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

    def add(self, old: Array, new: Array) -> None:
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
        """Single scores, one for each row, are taken as one vector."""
        rows = np.moveaxis(array, self._batch_axis, 0)
        return rows.reshape(1 if rows.size == len(rows) else len(rows), -1)

    def _count(self, agrees: Array) -> None:
        self._agreed += int(np.count_nonzero(agrees))
        self._judged += int(np.size(agrees))
