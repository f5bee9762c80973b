"""What a GPU is to make of a JPEG."""

from typing import Literal

from msgspec import Struct

# For one picture, and for those that are decoded together.
MOST_PIXELS = 2**25


class Resize(Struct, array_like=True, gc=False):
    """Sizes are a width and a height, of the picture once it is upright."""

    picture: tuple[int, int]
    # EXIF's, from 1 to 8.
    orientation: int
    # The corners of the part to keep, and the size that it gets.
    box: tuple[float, float, float, float]
    size: tuple[int, int]
    resample: Literal["bilinear", "bicubic"]

    @property
    def pixels(self) -> int:
        """The most that any of its steps holds."""
        return max(self.picture[0], self.size[0]) * max(self.picture[1], self.size[1])
