"""An engine that was built with no GPU meets its examples at its first load."""

from dataclasses import replace

import onnx

from enginesmith.backends import load_engine
from enginesmith.backends.interface import BackendConfig
from enginesmith.builder.job import BuildJob
from enginesmith.builder.steps.run import run_build
from enginesmith.options.parsing import parse_options
from enginesmith.runner.loading import verify_first_load
from tests.examples.test_guard import SWAPPED, embeddings
from tests.support import text
from tests.support.builds import Recorder, needs_rtx


@needs_rtx
def test_the_runner_finds_the_examples_and_the_tokenizer_with_the_cases(tmp_path):
    model, tokenizer, examples = (tmp_path / name for name in ("m.onnx", "t.json", "e.json"))
    onnx.save(text.encoder(), model)
    examples.write_bytes(embeddings()[1][1])
    options = parse_options({"backend": "tensorrt", "task": "embed"})
    config = BackendConfig(tmp_path)
    job = BuildJob(model, options, tmp_path, config, tokenizer=tokenizer, examples=examples)

    def first_load(name, vocabulary):
        (folder := tmp_path / name).mkdir()
        tokenizer.write_bytes(text.tokenizer_json(vocabulary))
        built = run_build(replace(job, work_dir=folder), Recorder())
        assert (built.error, built.verification.passed) == (None, None)
        tokenizer.unlink()
        # With no GPU here either, ONNX Runtime runs the graph that was compiled.
        engine = load_engine("onnxruntime", built.onnx, built.signature, config)
        return verify_first_load(engine, built.signature, built.reference)

    assert first_load("right", text.VOCABULARY).end_to_end
    failed = first_load("wrong", SWAPPED)
    assert failed.passed is False
    assert "3 of 3 examples did not get the right reply" in failed.reason
