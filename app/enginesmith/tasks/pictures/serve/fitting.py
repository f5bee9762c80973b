"""Works out where a picture goes in a model's input, to the pixel that its library would."""

from dataclasses import dataclass

from enginesmith.core.signature import ImageInput
from enginesmith.tasks.pictures.spec import FittedPicture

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
        """Returns the size of the part of the canvas that the picture covers."""
        return min(self.scaled[0], self.canvas[0]), min(self.scaled[1], self.canvas[1])

    @property
    def kept(self) -> tuple[float, float, float, float]:
        """Returns the corners, in the picture, of the part that is shown."""
        (width, height), (wide, high) = self.picture, self.scaled
        left, top = max(-self.offset[0], 0), max(-self.offset[1], 0)
        right, bottom = left + self.shown[0], top + self.shown[1]
        return (
            left * width / wide,
            top * height / high,
            right * width / wide,
            bottom * height / high,
        )

    def describe(self) -> FittedPicture:
        width, height = self.picture
        return {"width": width, "height": height, "scale": self.scale, "offset": self.offset}


class WrongSize(Exception):
    """The model does not take a picture's size. The message completes "The picture ..."."""


def place(picture: Size, image: ImageInput) -> Placement:
    (width, height), canvas = picture, (image.width, image.height)
    high, wide = image.uncropped
    match image.fit:
        case "limit":
            scaled = canvas = _limited(picture, image)
        case "resize" | "squash":
            scaled = wide, high
        case "letterbox":
            scale = min(wide / width, high / height)
            scaled = max(round(width * scale), 1), max(round(height * scale), 1)
        case "corner":
            scale = min(wide / width, high / height)
            scaled = max(int(width * scale), 1), max(int(height * scale), 1)
            return Placement(picture, scaled, canvas)
        case "border":
            scaled = _divided(picture, max(width / wide, height / high))
        case "crop" if image.rounding == "timm" and wide != high:
            scaled = _divided(picture, min(width / wide, height / high))
        case "crop":
            scaled = max(wide, width * high // height), max(high, height * wide // width)
        case "none" if picture != canvas:
            raise WrongSize(
                f"is {width} wide and {height} high, and the model scales none. Send one that is "
                f"{image.width} by {image.height}, or rebuild it with another fit in image"
            )
        case "none" | "centre":
            scaled = picture
    offset = _centred(scaled[0], canvas[0], image), _centred(scaled[1], canvas[1], image)
    return Placement(picture, scaled, canvas, offset)


def _divided(picture: Size, ratio: float) -> Size:
    return max(round(picture[0] / ratio), 1), max(round(picture[1] / ratio), 1)


def _centred(side: int, room: int, image: ImageInput) -> int:
    """Returns where a side starts on the canvas, which is below 0 if it is cropped."""
    if side <= room:
        return (room - side) // 2
    return -round((side - room) / 2) if image.rounding == "timm" else -((side - room) // 2)


def _limited(picture: Size, image: ImageInput) -> Size:
    """Keeps the proportions, except of a sliver whose short side is under the model's least."""
    step, sides = image.multiple_of, _in_proportion(picture, image)
    to_whole = int if image.rounding in ("down", "detr") else round
    width, height = (max(to_whole(side / step) * step, image.min_side) for side in sides)
    most = image.max_side // step * step
    if max(width, height) > most and not image.shrink:
        raise WrongSize(
            f"would become {width} wide and {height} high, and this build takes no side over "
            f'{most}. Rebuild it with a larger max_side in image, or with "shrink": true'
        )
    return min(width, most), min(height, most)


def _in_proportion(picture: Size, image: ImageInput) -> list[float]:
    """Scales both sides, in the libraries' own order of operations, which decides the rounding."""
    short, long = min(picture), max(picture)
    wanted, scale = max(image.short_side or short, image.min_side), None
    if closest := image.closest_side:
        scale = min((closest / side for side in reversed(picture)), key=lambda one: abs(1 - one))
    is_over = scale * long > image.max_side if scale else wanted * long > image.max_side * short
    if not (is_over and image.shrink):
        return [side * scale if scale else side * wanted // short for side in picture]
    if image.rounding == "down":
        return [side * (image.max_side / long) for side in picture]
    if image.rounding == "detr":
        exact = image.max_side * short / long
        if round(exact) == short:
            return list(picture)
        return [round(exact) if side == short else exact * long / short for side in picture]
    return [side * image.max_side / long for side in picture]
