"""A model that embeds pictures has the option `image`, and shares its others with text."""

from dataclasses import dataclass
from typing import Any

from enginesmith.core.options.declaration import OptionGroup, options_of
from enginesmith.core.options.values import invalid_option
from enginesmith.tasks.text.options import TextOptions

_SHARED = ("pooling", "normalize", "truncate_dim")


def embeds_pictures(options: Any) -> bool:
    return options.task == "embed" and bool(options.image)


@dataclass(frozen=True)
class PictureEmbeddingOptions(OptionGroup):
    def check(self) -> None:
        for name, option in options_of(TextOptions).items() if embeds_pictures(self) else ():
            if name not in _SHARED and getattr(self, name) != option.default:
                raise invalid_option(name, "it only serves text. Drop it, or image.")


OPTIONS = PictureEmbeddingOptions
