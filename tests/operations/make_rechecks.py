"""Saves the data folder that test_rechecks.py opens. Run it with release 0.2.0 installed:

python -m tests.operations.make_rechecks
"""

from pathlib import Path

from tests.operations.make_release import save_data
from tests.support import text
from tests.support.detectors import detr, yolo
from tests.support.models import accumulator, graph, lookup, scale
from tests.support.pictures import colour_classifier, labels_file
from tests.tasks.text.test_readings import CLIP

ARCHIVE = Path(__file__).with_name("rechecks-0.2.0.tar.xz")


def filling_in(shape, axis):
    """y = where(x == -999, x.shape[axis], x). Release 0.2.0 batched and padded that."""
    return graph(f"""
        g (float[{shape}] x) => (float[{shape}] y) <float rare = {{-999}}> {{
            size = Shape <start = {axis}, end = {axis + 1}> (x)
            filler = Cast <to = 1> (size)
            missing = Equal(x, rare)
            y = Where(missing, filler, x)
        }}""")


def fill(service):
    sized = service.deploy(filling_in("N, 2", 0), name="sized", refit="true")
    pin = {"active_build": sized["id"]}
    service.http.patch("/models/sized/versions/1", json=pin).raise_for_status()
    service.deploy(filling_in("N, L", 1), name="long", pad="x:0")
    service.deploy(lookup(), name="plain")
    service.deploy(scale(2, "1, 4"), name="freed", dynamic_batch="true")
    service.deploy(scale(2), name="plan", backend="tensorrt")
    service.deploy(accumulator(), name="sums", state="total=next_total")
    service.deploy(text.encoder(), name="text", task="embed", files=[text.tokenizer_part()])
    service.deploy(CLIP, name="clip", task="embed", refit="true", files=[text.tokenizer_part()])
    pictures = {"image": "imagenet", "files": [labels_file()], "refit": "true"}
    service.deploy(colour_classifier(), name="picture", **pictures)
    service.deploy(yolo(), name="yolo", task="detect", refit="true")
    service.deploy(detr("N, 3, 64, 64"), name="detr", task="detect", refit="true")


if __name__ == "__main__":
    save_data(ARCHIVE, fill)
