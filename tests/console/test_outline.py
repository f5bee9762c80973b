"""The browser's reading of ONNX files, against the onnx package's."""

import random
from pathlib import Path

import onnx
import pytest
from google.protobuf.message import DecodeError

from enginesmith.core.tensors import DATATYPES
from tests.console.browsing import as_file
from tests.support import models

CASES = sorted((Path(__file__).parent.parent / "cases").glob("*.onnx"))

READ = """async (picker) => {
    const { readOutline } = await import("/console/onnx/outline.js");
    return Promise.all([...picker.files].map(async (file) => {
        let bytes = 0;
        const slice = (start, end) => ((bytes += end - start), file.slice(start, end));
        return { outline: await readOutline({ size: file.size, slice }), bytes };
    }));
}"""


@pytest.fixture
def read(console):
    console.visit("system")
    picker = console.page.evaluate_handle(
        "Object.assign(document.createElement('input'), { type: 'file', multiple: true })"
    )
    picker.evaluate("(picker) => document.body.append(picker)")

    def read(files):
        picker.set_input_files(files)
        return picker.evaluate(READ)

    return read


def described(value):
    tensor = value.type.tensor_type
    dims = tensor.shape.dim
    sizes = [max(dim.dim_value, -1) if dim.HasField("dim_value") else -1 for dim in dims]
    dtype = tensor.elem_type and onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    return {
        "name": value.name,
        "datatype": DATATYPES.get(dtype, "other"),
        "shape": sizes if tensor.HasField("shape") else None,
        "dim_names": [dim.dim_param or None for dim in dims],
    }


def expected_inputs(content):
    try:
        model = onnx.load_from_string(content)
    except DecodeError:
        return None
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [described(value) for value in model.graph.input if value.name not in weights]
    return inputs if model.HasField("graph") else None


def inputs_of(results):
    return [result["outline"] and result["outline"]["inputs"] for result in results]


def test_every_case_reads_as_it_does_in_onnx(read):
    assert len(CASES) > 40
    assert inputs_of(read(CASES)) == [expected_inputs(path.read_bytes()) for path in CASES]


def test_a_negative_size_is_free_and_a_cut_file_is_not_onnx(read):
    model = models.masked_sum()
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = -1
    whole = model.SerializeToString()
    cuts = [whole[:length] for length in range(len(whole) + 1)]
    found = inputs_of(read([as_file("cut.onnx", cut) for cut in cuts]))
    assert found == [expected_inputs(cut) for cut in cuts]
    assert found[-1][0]["shape"] == [-1, -1]


def test_damage_never_raises(read):
    generator, whole = random.Random(0), models.masked_sum().SerializeToString()
    damaged = [bytearray(whole) for _ in range(200)]
    for content in damaged:
        content[generator.randrange(len(whole))] = generator.randrange(256)
    found = inputs_of(read([as_file("damaged.onnx", bytes(content)) for content in damaged]))
    assert 0 < found.count(None) < len(damaged)


def test_weights_in_a_subgraph_are_found(read):
    model = models.graph("""
        g (bool c) => (float y) {
            y = If(c) <then_branch = a () => (float z) { z = Constant <value = float {1}> () },
                       else_branch = b () => (float z) { z = Constant <value = float {2}> () }>
        }""")
    tensor = model.graph.node[0].attribute[1].g.node[0].attribute[0].t
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="weights/else.bin")
    assert read([as_file("if.onnx", model)])[0]["outline"]["externalFiles"] == ["else.bin"]


def test_the_weights_of_a_two_gigabyte_file_are_stepped_over(read, tmp_path):
    def varint(value):
        return bytes([*((value >> shift) & 127 | 128 for shift in (0, 7, 14, 21)), value >> 28])

    # A graph, whose initializer's raw_data is a hole in the file, and then the rest of the graph.
    size, rest = 2**31 - 2**20, models.scale().graph.SerializeToString()
    tensor = b"\x4a" + varint(size)
    initializer = b"\x2a" + varint(len(tensor) + size) + tensor
    with (tmp_path / "large.onnx").open("wb") as file:
        file.write(b"\x3a" + varint(len(initializer) + size + len(rest)) + initializer)
        file.seek(size, 1)
        file.write(rest)
    [result] = read([tmp_path / "large.onnx"])
    assert [tensor["shape"] for tensor in result["outline"]["inputs"]] == [[-1, 4]]
    assert result["bytes"] <= 2**17
