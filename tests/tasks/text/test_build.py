"""Pooling in the graph, and models that do not fit their tokenizer or task."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from enginesmith.backends.interface import BackendConfig
from enginesmith.builder.job import BuildJob
from enginesmith.builder.steps.run import run_build
from enginesmith.options.parsing import parse_options
from enginesmith.tasks.text.build.pooling import with_embedding
from tests.support import text
from tests.support.builds import Recorder, finding, needs_rtx, normal
from tests.support.models import graph, scale


def build(folder, model, tokenizer=None, backend="onnxruntime", earlier=None, **options):
    onnx.save(model, folder / "model.onnx")
    (folder / "tokenizer.json").write_bytes(tokenizer or text.tokenizer_json())
    job = BuildJob(
        folder / "model.onnx",
        parse_options({"backend": backend, "task": "embed"} | options),
        Path(tempfile.mkdtemp(dir=folder)),
        BackendConfig(folder / "cache"),
        tokenizer=folder / "tokenizer.json",
        **earlier or {},
    )
    return run_build(job, Recorder())


def table_model(inputs, output, nodes):
    model = graph(f"g ({inputs}) => ({output}) {{ states = Gather(words, input_ids) {nodes} }}")
    model.graph.initializer.append(onnx.numpy_helper.from_array(text.WEIGHTS["words"], "words"))
    return model


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("mask", [None, "mask"])
@pytest.mark.parametrize("pooling", ["mean", "cls", "last"])
def test_pooling_takes_the_tokens_that_the_mask_keeps(tmp_path, pooling, mask, opset):
    # Its output already has the name that the vectors get.
    body = "(float[N, L, 4] x, int64[N, L] mask) => (float[N, L, 4] embedding)"
    onnx.save(graph(f"g {body} {{ embedding = Identity(x) }}", opset), tmp_path / "m.onnx")
    path = with_embedding(
        tmp_path / "m.onnx", tmp_path / "p.onnx", "embedding", mask, pooling, True
    )
    x, kept = normal(3, 4, 4), np.array([[1, 1, 1, 1], [1, 1, 0, 0], [0, 0, 1, 1]])
    vectors, norms = onnxruntime.InferenceSession(path).run(None, {"x": x, "mask": kept})
    rows = [row[keep > 0] if mask else row for row, keep in zip(x, kept, strict=True)]
    right = [
        {"mean": r.mean(0), "cls": x[n, 0], "last": r[-1]}[pooling] for n, r in enumerate(rows)
    ]
    np.testing.assert_allclose(vectors, text.unit(np.array(right)), atol=1e-6)
    np.testing.assert_allclose(vectors * norms, right, atol=1e-6)


@needs_rtx
@pytest.mark.parametrize("pooling", ["mean", "last"])
def test_tensorrt_builds_the_pooled_graph_in_fp16(tmp_path, pooling):
    result = build(tmp_path, text.encoder(), backend="tensorrt", precision="fp16", pooling=pooling)
    assert result.error is None
    assert [(s.name, s.datatype, s.shape) for s in result.signature.outputs] == [
        ("embedding", "FP32", (-1, text.WIDTH)),
        ("embedding_norm", "FP32", (-1, 1)),
    ]
    assert result.signature.padding
    assert result.signature.task["max_length"] == text.POSITIONS


def test_a_graph_that_pools_by_itself_keeps_its_own_vectors(tmp_path):
    outputs = "float[N, L, 8] states, float[N, 8] sentence_embedding"
    nodes = "sentence_embedding = ReduceMax <axes = [1], keepdims = 0> (states)"
    result = build(tmp_path, table_model("int64[N, L] input_ids", outputs, nodes), normalize="no")
    ids = np.array([[2, 6, 3]])
    (vectors,) = onnxruntime.InferenceSession(result.onnx).run(None, {"input_ids": ids})
    np.testing.assert_array_equal(vectors, text.WEIGHTS["words"][ids].max(1))


def test_probabilities_are_not_squashed_again(tmp_path):
    nodes = "top = ReduceMax <axes = [1], keepdims = 0> (states) shares = Softmax(top)"
    model = table_model("int64[N, L] input_ids", "float[N, 8] shares", nodes)
    assert build(tmp_path, model, task="classify").signature.task["activation"] == "none"


def test_a_much_smaller_tokenizer_gets_a_warning(tmp_path):
    model = text.encoder()
    model.graph.initializer[-3].CopyFrom(onnx.numpy_helper.from_array(normal(2000, 8), "words"))
    result = build(tmp_path, model)
    assert (result.error, finding(result, "tokenizer_mismatch").severity) == (None, "warning")


WITH_CACHE = table_model(
    "int64[N, L] input_ids, float[N, 1, 8] past", "float[N, L, 8] y", "y = Add(states, past)"
)
FIXED = table_model("int64[N, 16] input_ids", "float[N, 16, 8] states", "")
LARGER = text.tokenizer_json([*text.VOCABULARY, "more"])


@pytest.mark.parametrize(
    ("model", "options", "code", "cause"),
    [
        (text.encoder(), {"tokenizer": LARGER}, "tokenizer_mismatch", "up to 23, but the model's"),
        (scale(), {}, "tokenizer_mismatch", "no such token ids"),
        (WITH_CACHE, {}, "tokenizer_mismatch", "also needs 'past'"),
        (FIXED, {}, "tokenizer_mismatch", "no attention_mask"),
        (text.encoder(2), {}, "task_mismatch", "'logits' [-1, 2]"),
        (text.encoder(), {"task": "classify"}, "task_mismatch", "FOLDER --export"),
        (text.encoder(3), {"task": "rerank"}, "task_mismatch", "'logits' has 3"),
        (text.encoder(), {"max_length": "49"}, "max_length_mismatch", "max_length=48"),
        (text.encoder(), {"max_length": "2"}, "max_length_mismatch", "at least 3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_does_not_fit_is_refused_with_the_cause(tmp_path, model, options, code, cause):
    result = build(tmp_path, model, **options)
    assert result.findings[0].code == code
    assert cause in result.error
