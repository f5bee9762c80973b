"""The nodes that the service puts around a picture model."""

import json
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tests.operations.make_rechecks import ARCHIVE
from tests.support.builds import built
from tests.support.detectors import detr, yolo
from tests.support.pictures import colour_classifier

STORED = {
    "picture": (colour_classifier, {"image": "imagenet"}),
    "yolo": (yolo, {"task": "detect"}),
    "detr": (lambda: detr("N, 3, 64, 64"), {"task": "detect"}),
}


def names(path):
    graph = onnx.load(path, format="protobuf").graph
    nodes = [(node.op_type, node.name, [*node.input], [*node.output]) for node in graph.node]
    return nodes, [weight.name for weight in graph.initializer]


@pytest.mark.parametrize("name", STORED)
def test_they_have_the_names_by_which_an_engine_of_0_2_0_is_refitted(tmp_path, name):
    shutil.unpack_archive(ARCHIVE, tmp_path)
    with closing(sqlite3.connect(tmp_path / "enginesmith.db")) as database:
        (stored,) = database.execute("SELECT artifacts FROM builds WHERE model = ?", [name])
    digest = json.loads(stored[0])["onnx"]["sha256"]
    make, options = STORED[name]
    onnx.save(make(), tmp_path / "model.onnx")
    result = built(tmp_path, tmp_path / "model.onnx", **options)
    assert names(result.onnx) == names(tmp_path / "blobs" / digest[:2] / digest)


def test_a_sparse_weight_survives_them(tmp_path):
    model = colour_classifier()
    del model.graph.initializer[:]
    values = numpy_helper.from_array(np.float32([1, 2, 3]), "w")
    places = numpy_helper.from_array(np.int64([0, 4, 8]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [3, 3, 1, 1]))
    onnx.save(model, tmp_path / "model.onnx")
    assert built(tmp_path, tmp_path / "model.onnx", image="imagenet").verification.passed
