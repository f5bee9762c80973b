"""The family of models with image inputs. `Signature.images` holds all that serving needs."""

from typing import Annotated, NotRequired, TypedDict

from msgspec import Meta

from enginesmith.tasks.family import Family, Nothing


class FittedPicture(TypedDict):
    """A point of the upright picture lies at `point * scale + offset` in the model's input."""

    width: int
    height: int
    scale: Annotated[tuple[float, float], Meta(description="x, y")]
    offset: Annotated[tuple[int, int], Meta(description="x, y")]
    input: NotRequired[Annotated[str, Meta(description="If several inputs got pictures.")]]


FAMILY = Family("pictures", "takes pictures", Nothing, answers={"pictures": list[FittedPicture]})
