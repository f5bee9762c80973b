import json

import onnx
import typer
from typer.testing import CliRunner

from enginesmith.cli.check import check
from tests.support import faults
from tests.support.builds import CASES, needs_rtx, save_graph


def run(*arguments):
    app = typer.Typer()
    app.command()(check)
    return CliRunner().invoke(app, [str(argument) for argument in arguments])


@needs_rtx
def test_a_repaired_graph_is_written(tmp_path):
    done = run(CASES / "ort_fused_conv.onnx", "--output", tmp_path / "out.onnx")
    assert done.exit_code == 0
    assert "after repairs" in done.stdout
    assert [node.op_type for node in onnx.load(tmp_path / "out.onnx").graph.node] == [
        "Conv",
        "Relu",
    ]


@needs_rtx
def test_a_refusal_is_reported_as_json_with_a_failing_exit(tmp_path):
    done = run(CASES / "custom_op.onnx", "--json", "--output", tmp_path / "out.onnx")
    report = json.loads(done.stdout)
    assert (done.exit_code, report["state"]) == (1, "failed")
    assert report["findings"][0]["node"] == "dcn1"
    assert not (tmp_path / "out.onnx").exists()


def test_trtexec_flags():
    shapes = [f"--{name}Shapes=x:{n}x3x16x16" for name, n in (("min", 1), ("opt", 2), ("max", 4))]
    model = CASES / "dynamic_channels.onnx"
    report = json.loads(run(model, "--backend=onnxruntime", "--fp16", "--json", *shapes).stdout)
    assert report["profiles"]["default"]["x"]["max"] == [4, 3, 16, 16]
    assert report["verification"]["passed"]


def test_tensors_are_described_as_the_service_describes_them():
    done = run(CASES / "kv_cache_decoder.onnx", "--backend=onnxruntime", "--batching=off", "--json")
    report = json.loads(done.stdout)
    inputs = {one["name"]: one for one in report["inputs"]}
    (rule,) = inputs["attention_mask"]["axis_rules"]
    assert {part["input"] for part in rule["sum_of"]} == {"past_key_values.0.key", "input_ids"}
    assert {one["batch_axis"] for one in report["inputs"] + report["outputs"]} == {None}


def test_a_build_that_is_killed_still_gives_a_report(monkeypatch):
    monkeypatch.setenv("ENGINESMITH_BUILD_MEMORY_MB", "1")
    done = run(CASES / "refit_conv_pool.onnx", "--backend=onnxruntime")
    assert done.exit_code == 1
    assert "build_memory_limit" in done.stdout


def test_mistakes_in_the_options_exit_with_2():
    model = CASES / "refit_conv_pool.onnx"
    for options in (["--dims=batch"], ["--fp16", "--int8"], ["--output", model]):
        assert run(model, *options).exit_code == 2


@needs_rtx
def test_reduce_writes_the_smallest_model_that_fails(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = run(faults.unexplained(tmp_path), "--dims=rows=1:2:4", "--reduce", "--json")
    report = json.loads(done.stdout)
    assert (done.exit_code, report["findings"][0]["node"]) == (1, "fault")
    assert faults.Reproducer((tmp_path / report["reproducer"]).read_bytes()).nodes == ["fault"]


@needs_rtx
def test_a_reproducer_names_the_operator_and_a_node_with_no_name(tmp_path):
    model = save_graph(tmp_path, "(float[2, 3, 3] x) => (float[2] y) { y = Det(x) }")
    assert run(model, "--reduce", "--output", tmp_path / "small.zip").exit_code == 1
    readme = faults.Reproducer((tmp_path / "small.zip").read_bytes()).files["README.txt"].decode()
    assert "Its compile fails at Det, with the error" in readme
    assert "\n  Det y\n" in readme


@needs_rtx
def test_the_search_can_be_turned_off(tmp_path, monkeypatch):
    monkeypatch.setenv("ENGINESMITH_REDUCE_SECONDS", "0")
    report = json.loads(run(faults.aborting(tmp_path), "--reduce", "--json").stdout)
    assert (report["findings"][0]["node"], report["reproducer"]) == (None, None)
