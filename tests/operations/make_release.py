"""Saves a release's data folder and what it offers: python -m tests.operations.make_release

It keeps the files that exist.
"""

import json
import socket
import sqlite3
import sys
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np

from enginesmith import __version__
from enginesmith.catalog.blob_store import MARK_NAME
from tests.operations.offer import read_offer
from tests.support import text
from tests.support.models import accumulator, graph, scale
from tests.support.operations import NO_GPU, ONES, with_weights_at
from tests.support.pictures import colour_classifier, labels_file
from tests.support.pipelines import deploy_pipeline
from tests.support.service import Service, npz

RELEASES = Path(__file__).with_name("releases")
KEY = {"Idempotency-Key": "first-upload"}
ADMIN = "an-admin-key-for-the-fixture"
SHIFTING = """
from pathlib import Path

OFFSET = float(Path(__file__).with_name("offset.txt").read_text())

async def infer(inputs, models):
    return {"y": (await models["guarded"](x=inputs["x"]))["y"] + OFFSET}
"""


def fill(service):
    service.deploy(scale(2), name="scale", headers=KEY, dims="N=1:2:4")
    service.deploy(scale(3), name="scale")
    service.http.patch("/models/scale", json={"live_version": 1, "keep_loaded": True})
    service.infer("scale", {"x": [[1, 2, 3, 4]]})
    weights = ("data", ("w.bin", np.arange(4, dtype=np.float32).tobytes()))
    sample = ("sample", ("sample.npz", npz(x=np.ones((2, 4), np.float32))))
    service.deploy(with_weights_at("w.bin"), name="external", files=[weights, sample])
    service.deploy(scale(2), name="plan", backend="tensorrt")
    unknown = graph("g (float[1] x) => (float[1] y) { y = Unheard(x) }")
    assert service.upload(unknown, name="failed").status_code == 422
    service.deploy(scale(2), name="deleted")
    service.http.delete("/models/deleted")
    fill_since_0_2(service)
    fill_since_0_3(service)
    service.environment["ENGINESMITH_NO_BUILDER"] = "true"
    service.restart()
    service.upload(scale(5), name="queued", wait=False)


def fill_since_0_2(service):
    service.deploy(text.encoder(), name="text", task="embed", files=[text.tokenizer_part()])
    service.deploy(colour_classifier(), name="picture", image="imagenet", files=[labels_file()])
    service.deploy(accumulator(), name="sums", state="total=next_total")
    service.deploy(scale(2), name="released", tags='{"team": "search"}', precision="auto")
    service.deploy(scale(3), name="released", stage="true")
    changes = {"shadow": {"version": 2}, "replicas": 2, "isolated": True}
    service.http.patch("/models/released", json=changes).raise_for_status()
    service.http.post("/keys", json={"name": "team", "models": ["text"]}).raise_for_status()


def fill_since_0_3(service):
    example = {"request": {"inputs": ONES}, "reply": {"outputs": {"y": {"data": [[2.0] * 4]}}}}
    examples = ("examples", ("examples.json", json.dumps([example])))
    service.deploy(scale(2), name="guarded", files=[examples])
    fields = {"task": "embed", "prompts": '{"query": "the "}', "default_prompt": "query"}
    service.deploy(text.encoder(), name="prompted", files=[text.tokenizer_part()], **fields)
    parts = {"uses": "guarded", "data": {"offset.txt": b"0"}, "examples": [example]}
    deploy_pipeline(service, SHIFTING, name="shifting", **parts)


def save_offer(path):
    with tempfile.TemporaryDirectory() as folder, Service(folder, environment=NO_GPU) as service:
        offer = read_offer(service)
    sections = []
    for name, section in offer.items():  # One line for each command, metric, route or body.
        if isinstance(section, dict):
            lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in section.items())
            sections.append(f'"{name}": {{\n' + ",\n".join(lines) + "\n}")
        else:
            sections.append(f'"{name}": {json.dumps(section)}')
    path.write_text("{\n" + ",\n".join(sections) + "\n}\n")


def save_data(path, fill=fill):
    with tempfile.TemporaryDirectory() as folder:
        with Service(folder, environment=NO_GPU, admin_keys=ADMIN, pipelines=True) as service:
            fill(service)
        data = service.data_dir
        with closing(sqlite3.connect(data / "enginesmith.db")) as database:
            database.execute("UPDATE build_logs SET text = replace(text, ?, '')", [f"{folder}/"])
            database.commit()
            database.execute("VACUUM")  # Deleted rows name the worker's host.
        files = [data / "enginesmith.db", *data.glob(f"blobs/{MARK_NAME}")]
        files += sorted(data.glob("blobs/*/*"))
        private = [folder, sys.prefix, str(RELEASES.parents[2]), socket.gethostname()]
        for file in files:
            # A very short host name would be found in any binary file.
            found = [
                word for word in private if len(word) > 4 and word.encode() in file.read_bytes()
            ]
            assert not found, f"{file.name} holds {found}"
        with tarfile.open(path, "w:xz") as archive:
            for file in files:
                entry = tarfile.TarInfo(str(file.relative_to(data)))
                entry.size = file.stat().st_size
                with file.open("rb") as content:
                    archive.addfile(entry, content)


def main():
    for suffix, save in (("tar.xz", save_data), ("json", save_offer)):
        if not (path := RELEASES / f"{__version__}.{suffix}").exists():
            save(path)


if __name__ == "__main__":
    main()
