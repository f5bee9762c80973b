"""YOLOX gives each box as an offset from a cell of a grid, and as the logarithm of its size."""

import numpy as np

from enginesmith.core.tensors import Array
from enginesmith.tasks.detection.build.source import Grid

_STRIDES = ((8, 16, 32), (8, 16, 32, 64))


def grid_of(rows: int, height: int, width: int) -> Grid:
    """Returns the grid that has this many cells on an input of this size, or an empty one."""
    for strides in _STRIDES:
        grid = tuple((height // stride, width // stride, stride) for stride in strides)
        if sum(down * across for down, across, _ in grid) == rows:
            return grid
    return ()


def cells_of(grid: Grid) -> tuple[Array, Array]:
    """Returns each cell's place as [cells, 2], x first, and its stride as [cells, 1]."""
    cells = [
        (x, y, stride) for down, across, stride in grid for y in range(down) for x in range(across)
    ]
    table = np.array(cells, np.float32)
    return table[:, :2], table[:, 2:]
