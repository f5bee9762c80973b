"""Shapes and their limits. This imports no NumPy, so that options and flags can use it."""

Shape = tuple[int, ...]

# The size of an axis that may have any size.
FREE = -1
MAX_DIMENSION = 2**31 - 1
MAX_RANK = 8
