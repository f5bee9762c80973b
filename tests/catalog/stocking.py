import uuid

from enginesmith.catalog.blob_store import measure
from enginesmith.catalog.records import BuildOrder, Upload
from enginesmith.core.targets import Target
from enginesmith.options.build import BuildOptions

CPU = Target("onnxruntime", "1.30")
ORDER = BuildOrder(BuildOptions("onnxruntime"))


def add_version(catalog, folder, name="m", content=b"model", order=ORDER):
    """As an upload does. Returns its build and its blob."""
    file = folder / uuid.uuid4().hex
    file.write_bytes(content)
    blob = measure(file)
    with catalog.blobs.storing({blob: file}):
        return catalog.models.add_version(name, Upload(blob), order).build, blob
