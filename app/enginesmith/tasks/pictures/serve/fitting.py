"""Where a picture goes in a model's input."""

from dataclasses import dataclass

from enginesmith.core.signature import ImageInput

# Width, then height.
Size = tuple[int, int]


@dataclass(frozen=True, slots=True)
class Placement:
    """An upright `picture` is scaled to `scaled`, and its corner put at `offset` on `canvas`."""

    picture: Size
    scaled: Size
    canvas: Size
    offset: Size = (0, 0)

    @property
    def scale(self) -> tuple[float, float]:
        return self.scaled[0] / self.picture[0], self.scaled[1] / self.picture[1]

    @property
    def shown(self) -> Size:
        """What it covers of the canvas."""
        return min(self.scaled[0], self.canvas[0]), min(self.scaled[1], self.canvas[1])

    @property
    def kept(self) -> tuple[float, float, float, float]:
        """The corners, in the picture, of what is shown."""
        (width, height), (wide, high) = self.picture, self.scaled
        left, top = max(-self.offset[0], 0), max(-self.offset[1], 0)
        right, bottom = left + self.shown[0], top + self.shown[1]
        return (
            left * width / wide,
            top * height / high,
            right * width / wide,
            bottom * height / high,
        )

    def describe(self) -> dict[str, object]:
        width, height = self.picture
        return {"width": width, "height": height, "scale": self.scale, "offset": self.offset}


def place(picture: Size, image: ImageInput) -> Placement:
    (width, height), canvas = picture, (image.width, image.height)
    match image.fit:
        case "resize":
            return Placement(picture, canvas, canvas)
        case "limit":
            scaled = _limited(picture, image)
            return Placement(picture, scaled, scaled)
        case "letterbox":
            scale = min(image.width / width, image.height / height)
            scaled = max(round(width * scale), 1), max(round(height * scale), 1)
            offset = (image.width - scaled[0]) // 2, (image.height - scaled[1]) // 2
        case "crop":
            # Sizes round down, as in the training libraries.
            wide, high = (int(side / image.crop_fraction) for side in canvas)
            scaled = max(wide, width * high // height), max(high, height * wide // width)
            offset = -((scaled[0] - image.width) // 2), -((scaled[1] - image.height) // 2)
    return Placement(picture, scaled, canvas, offset)


def _limited(picture: Size, image: ImageInput) -> Size:
    """Only a sliver, whose short side would be under the model's least, loses its proportions."""
    short, long, step = min(picture), max(picture), image.multiple_of
    wanted = max(image.short_side or short, image.min_side)
    if wanted * long > image.max_side * short:
        sides = [side * image.max_side / long for side in picture]
    else:
        sides = [side * wanted // short for side in picture]
    width, height = (
        min(max(round(s / step) * step, image.min_side), image.max_side) for s in sides
    )
    return width, height
