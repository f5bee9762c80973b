"""The family of models with image inputs. `Signature.images` holds all that serving needs."""

from enginesmith.tasks.family import Family, Nothing

FAMILY = Family("pictures", "takes pictures", Nothing)
