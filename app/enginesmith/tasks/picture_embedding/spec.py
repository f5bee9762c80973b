"""The family of models that embed pictures."""

from enginesmith.tasks.family import Family, Nothing

# What the libraries call a picture's vector, best first: CLIP's is projected from the pooled one.
VECTOR_OUTPUTS = ("image_embeds", "image_features", "embedding", "pooler_output")

FAMILY = Family("picture_embedding", "embeds pictures", Nothing)
