"""Tiny image models, and pictures whose right answers are easy to state."""

import io

import numpy as np
from PIL import Image

from tests.support.models import graph

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
COLOURS = "red\ngreen\nblue\n"


def echo(shape="N, 3, 8, 12", kind="float"):
    """y = x, so a reply shows what the uploaded graph was given."""
    return graph(f"g ({kind}[{shape}] x) => ({kind}[{shape}] y) {{ y = Identity(x) }}")


def colour_classifier(shape="N, 3, 16, 16", gain=1.0):
    """A score for each channel: `gain` times its mean."""
    weights = ", ".join(map(str, (np.eye(3) * gain).flat))
    return graph(f"""
        g (float[{shape}] x) => (float[{shape.split(",")[0]}, 3] y)
        <float[3, 3, 1, 1] w = {{{weights}}}> {{
            mixed = Conv(x, w)
            pooled = GlobalAveragePool(mixed)
            y = Flatten(pooled)
        }}""")


def embedder(*outputs):
    """Its vector is a picture's mean colour, which `image_embeds` negates."""
    made = {
        "last_hidden_state": ("N, 64, 3", "Transpose <perm = [0, 2, 1]> (tokens)"),
        "pooler_output": ("N, 3, 1, 1", "Identity(pooled)"),
        "image_embeds": ("N, 3", "Neg(flat)"),
        "logits": ("N, 3", "Identity(flat)"),
    }
    declared = ", ".join(f"float[{made[name][0]}] {name}" for name in outputs)
    nodes = "\n".join(f"{name} = {made[name][1]}" for name in outputs)
    return graph(f"""
        g (float[N, 3, 8, 8] x) => ({declared}) <int64[3] shape = {{0, 3, 64}}> {{
            tokens = Reshape(x, shape)
            pooled = GlobalAveragePool(x)
            flat = Flatten(pooled)
            {nodes}
        }}""")


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def normalised(pixels):
    """NHWC pixels, as an ImageNet model takes them."""
    return ((pixels / 255 - MEAN) / STD).transpose(0, 3, 1, 2).astype(np.float32)


def encoded(picture, kind="PNG", **options):
    stream = io.BytesIO()
    picture = picture if isinstance(picture, Image.Image) else Image.fromarray(picture)
    picture.save(stream, kind, **options)
    return stream.getvalue()


def plain(colour, size=(40, 30), kind="PNG"):
    return encoded(Image.new("RGB", size, colour), kind)


def labels_file(text=COLOURS):
    return ("labels", ("labels.txt", text if isinstance(text, bytes) else text.encode()))


def send_pictures(service, model, *pictures, name="x", **options):
    files = [(name, ("picture", picture)) for picture in pictures]
    return service.http.post("/infer", data={"model": model, **options}, files=files)


def best_labels(response):
    assert response.status_code == 200, response.text
    return [row[0]["label"] for row in response.json()["outputs"]["y"]["classes"]]
