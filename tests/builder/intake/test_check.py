import gzip
import io
import pickle
import struct
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from enginesmith.builder.intake.check import check_upload
from enginesmith.core.errors import InvalidInput
from enginesmith.doctor.graph import sample_file
from enginesmith.doctor.graph.file_kinds import check_kind
from enginesmith.doctor.graph.model_file import MAX_NESTING, external_files, read_model
from enginesmith.doctor.refusal import Refusal
from tests.support.builds import CASES, normal, save_graph

GOOD = CASES / "refit_conv_pool.onnx"
POINTER = "version https://git-lfs.github.com/spec/v1\r\noid sha256:77\r\nsize 5\r\n"


def zipped(name, data=b"x"):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(name, data)
    return buffer.getvalue()


def written(folder, data, name="upload"):
    (folder / name).write_bytes(data if isinstance(data, bytes) else data.SerializeToString())
    return folder / name


def refused(*arguments, **options):
    with pytest.raises(InvalidInput) as caught:
        check_upload(*arguments, **options)
    assert caught.value.details["findings"][0]["fix"]
    return caught.value


@pytest.mark.parametrize(
    ("data", "code", "words"),
    [
        (b" \r\n", "empty_file", "empty"),
        (POINTER.encode("utf-8-sig"), "git_lfs_pointer", "git lfs pull"),
        (POINTER.encode("utf-16"), "git_lfs_pointer", "Git LFS"),
        (b"\n<!DOCTYPE html><html>", "web_page", "web page"),
        (b'{"error": "Entry not found"}', "not_onnx", "JSON"),
        (zipped("archive/data.pkl"), "pytorch_checkpoint", "torch.onnx.export"),
        (pickle.dumps({"weights": 1}, 2), "pytorch_checkpoint", "PyTorch"),
        (struct.pack("<Q", 9) + b'{"w": {}}\0', "other_format", "safetensors"),
        (b"GGUF\x03\0\0\0", "other_format", "GGUF"),
        (b"\x89HDF\r\n\x1a\n", "other_format", "Keras"),
        (b"\x1c\0\0\0TFL3\0", "other_format", "TFLite"),
        (b"\x0a\x10\x0a\x01x\x12\x0bPlaceholder", "other_format", "TensorFlow"),
        (b"ftrt\0\0\0\0", "tensorrt_engine", "engine"),
        (zipped("model.onnx"), "archive", "Unpack"),
        (gzip.compress(b"model"), "archive", "Unpack"),
        (np.random.default_rng(0).bytes(4096), "not_onnx", "not an ONNX model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_named(tmp_path, data, code, words):
    error = refused(written(tmp_path, data), {})
    assert error.code == code
    assert words in error.message


def test_a_download_cut_anywhere_is_refused(tmp_path):
    whole = GOOD.read_bytes()
    for size in range(1, len(whole)):
        path = written(tmp_path, whole[:size])
        with pytest.raises(Refusal, match="truncated" if size > 12 else None):
            (check_kind(path), read_model(path, onnx.ModelProto))


def test_a_name_that_is_not_text(tmp_path):
    damaged = (CASES / "nms.onnx").read_bytes().replace(b"boxes", b"box\xc8s", 1)
    assert "UTF-8" in refused(written(tmp_path, damaged), {}).message


def test_the_api_process_stays_free_of_onnx():
    script = f"""if True:
        import pathlib, sys
        from enginesmith.builder.intake.check import check_upload
        print(check_upload(pathlib.Path({str(GOOD)!r}), {{}}), "onnx" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "{} False\n"


def external(location, name="w", **entries):
    tensor = TensorProto(name=name, data_type=1, dims=[4], data_location=TensorProto.EXTERNAL)
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=value)
    return tensor


def holding(*tensors):
    return helper.make_model(helper.make_graph([], "g", [], [], tensors))


def test_weights_are_matched_by_file_name(tmp_path):
    model = written(tmp_path, holding(external("parts/w.bin", offset="16")))
    weights = written(tmp_path, bytes(32), "tmp123")
    assert check_upload(model, {"w.bin": weights}) == {"parts/w.bin": "w.bin"}
    assert refused(model, {"other.bin": weights}).code == "external_data_missing"
    short = written(tmp_path, bytes(31), "short")
    assert refused(model, {"w.bin": short}).code == "external_data_truncated"
    twins = written(tmp_path, holding(external("a/w.bin"), external("b/w.bin", "v")))
    assert refused(twins, {"w.bin": weights}).code == "external_data_ambiguous"


@pytest.mark.parametrize(
    "location", ["/w.bin", "../w.bin", "a/../../w.bin", "..\\w.bin", "C:w.bin", "w\0.bin", "", "."]
)
def test_locations_stay_inside_the_upload(location):
    with pytest.raises(Refusal) as caught:
        external_files(holding(external(location)))
    assert caught.value.findings[0].code == "external_data_outside"


PLACES = {
    "sparse": lambda m: m.graph.sparse_initializer.add().indices,
    "attribute": lambda m: m.graph.node.add().attribute.add().t,
    "attribute list": lambda m: m.graph.node.add().attribute.add().tensors.add(),
    "sparse attribute": lambda m: m.graph.node.add().attribute.add().sparse_tensor.values,
    "subgraph": lambda m: m.graph.node.add().attribute.add().graphs.add().initializer.add(),
    "function": lambda m: m.functions.add(name="f").node.add().attribute.add().t,
    "function default": lambda m: m.functions.add(name="f").attribute_proto.add().t,
    "training": lambda m: m.training_info.add().algorithm.initializer.add(),
}


@pytest.mark.parametrize("place", PLACES)
def test_locations_are_checked_everywhere(tmp_path, place):
    model = holding()
    PLACES[place](model).CopyFrom(external("../w.bin"))
    assert refused(written(tmp_path, model), {}).code == "external_data_outside"


def nested(depth):
    model = holding()
    graph = model.graph
    for _ in range(depth):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch").g
        graph.name = "branch"
    return model


def test_nesting_has_a_limit(tmp_path):
    assert check_upload(written(tmp_path, nested(MAX_NESTING)), {}) == {}
    for depth in (MAX_NESTING + 1, 60):
        assert refused(written(tmp_path, nested(depth)), {}).code == "graph_too_deep"
    recursive = holding()
    recursive.functions.add(name="f").node.add(op_type="f")
    assert "calls itself" in refused(written(tmp_path, recursive), {}).message


def test_a_sample_is_a_plain_npz(tmp_path, monkeypatch):
    path = tmp_path / "sample.npz"
    np.savez(path, x=np.array([{}], object))
    assert "pickled" in refused(GOOD, {}, path).message
    assert refused(GOOD, {}, GOOD).code == "sample_invalid"
    np.savez_compressed(path, x=np.zeros(1000))
    assert check_upload(GOOD, {}, path) == {}
    monkeypatch.setattr(sample_file, "MAX_SAMPLE_BYTES", 4000)
    with pytest.raises(Refusal, match="the limit is 4000"):
        sample_file.check_sample(path)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("", "", None),
        ("LeakyRelu", "Elu", "node 1 was LeakyRelu 'act' and is now Elu 'act'"),
        ("0.5", "0.25", "attribute 'alpha' of node 'act'"),
        ("{-1, 2}", "{2, -1}", "weight 'to' was int64 [2] holding [-1, 2]"),
        ("[n, 4] x", "[1, 4] x", "input 'x' was float32 [-1, 4]"),
    ],
)
def test_a_refit_may_change_only_weights(tmp_path, old, new, words):
    text = """(float[n, 4] x) => (float[k, 2] y) <int64[2] to = {-1, 2}> {
        m = MatMul(x, w)
        [act] a = LeakyRelu<alpha = 0.5>(m)
        y = Reshape(a, to)
    }"""
    first = save_graph(tmp_path, text, name="first", w=normal(4, 4))
    stored = onnx.load(first)
    onnx.save(stored, first, save_as_external_data=True, location="w.bin", size_threshold=64)
    (tmp_path / "w.bin").unlink()
    second = save_graph(tmp_path, text.replace(old, new), w=normal(4, 4, seed=1))
    if words is None:
        assert check_upload(second, {}, same_graph_as=first) == {}
    else:
        error = refused(second, {}, same_graph_as=first)
        assert error.code == "graph_differs"
        assert words in error.message
