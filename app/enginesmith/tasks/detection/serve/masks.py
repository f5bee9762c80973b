"""Mixes each object's mask from the prototypes, in its picture's own pixels.

A mask is where the mix, enlarged bilinearly, is over zero within the box. Only the places where
each column crosses zero are worked out, so no array has the size of the picture.
"""

import numpy as np

from enginesmith.core.errors import TooLarge
from enginesmith.core.tensors import Array
from enginesmith.system.threads import give_way
from enginesmith.tasks.detection.run_lengths import encode_runs
from enginesmith.tasks.pictures.serve.fitting import Placement

# In one reply, where each takes a character or two. A person in a photo has a thousand or so.
MAX_RUNS = 2**22
_COLUMNS_AT_ONCE = 1024


class MaskWriter:
    """Writes the masks of one reply, and limits their size."""

    def __init__(self) -> None:
        self._runs_left = MAX_RUNS

    def mask(
        self, weights: Array, prototypes: Array, box: Array, placement: Placement
    ) -> dict[str, object]:
        """Returns COCO's form. The `box` is in the picture's pixels, and lies within them."""
        give_way()
        width, height = placement.picture
        left, top, right, bottom = np.ceil(box).astype(int).tolist()
        edges = [np.zeros(0, np.int64)]
        if left < right and top < bottom:
            across, down = (_Axis(placement, prototypes.shape[2 - n], n) for n in (0, 1))
            columns, rows = across.cells(left, right), down.cells(top, bottom)
            mix = np.nan_to_num(np.einsum("p,pyx->xy", weights, prototypes[:, rows, columns]))
            for start in range(left, right, _COLUMNS_AT_ONCE):
                xs = np.arange(start, min(start + _COLUMNS_AT_ONCE, right))
                which, cells = _crossings(_blend(mix, across.cell_at(xs) - columns.start))
                ys = np.ceil(down.pixel_at(cells + rows.start)).clip(top, bottom).astype(np.int64)
                edges.append(xs[which] * height + ys)
                self._count(len(which))
        # Two edges at one place cancel, as where a run goes on into the next column.
        places, times = np.unique(np.concatenate(edges), return_counts=True)
        places = places[(times % 2 == 1) & (places < width * height)]
        runs = np.diff(places, prepend=0, append=width * height)
        return {"size": [height, width], "counts": encode_runs(runs)}

    def _count(self, runs: int) -> None:
        self._runs_left -= runs
        if self._runs_left < 0:
            raise TooLarge(
                f"The masks have over {MAX_RUNS} runs in all. Raise threshold, state top_k, or "
                "send fewer or smaller pictures."
            )


class _Axis:
    """Converts between a picture's pixels and the prototypes' cells, along x or y."""

    def __init__(self, placement: Placement, count: int, axis: int) -> None:
        shrink = count / placement.canvas[axis]
        self._count = count
        self._scale = placement.scale[axis] * shrink
        # Both have their values at their centres.
        self._start = placement.offset[axis] * shrink + self._scale / 2 - 0.5

    def cell_at(self, pixels: Array) -> Array:
        return pixels * self._scale + self._start

    def pixel_at(self, cells: Array) -> Array:
        return (cells - self._start) / self._scale

    def cells(self, start: int, end: int) -> slice:
        """Returns the cells that the pixels from `start` to before `end` are blended from."""
        first, last = np.floor(self.cell_at(np.array([start, end - 1]))).astype(int).tolist()
        first = min(max(first, 0), self._count - 1)
        return slice(first, max(last + 2, first + 1))


def _blend(mix: Array, places: Array) -> Array:
    """Interpolates between the neighbours along the first axis."""
    places = places.clip(0, len(mix) - 1)
    before = places.astype(int)
    share = (places - before).astype(np.float32)[:, None]
    return np.asarray(mix[before] * (1 - share) + mix[np.minimum(before + 1, len(mix) - 1)] * share)


def _crossings(columns: Array) -> tuple[Array, Array]:
    """Returns the column and the place in it, in cells, of each edge of the mask."""
    count = columns.shape[1]
    inside = np.zeros((len(columns), count + 2), bool)
    inside[:, 1:-1] = columns > 0
    which, after = np.nonzero(inside[:, 1:] != inside[:, :-1])
    # Past its outer cells, a column keeps their values.
    places = np.where(after == 0, -np.inf, np.inf)
    inner = (after > 0) & (after < count)
    above, below = (columns[which[inner], after[inner] - n].astype(np.float64) for n in (1, 0))
    places[inner] = after[inner] - 1 + above / (above - below)
    return which, places
