import re
from pathlib import Path

import onnx
import pytest

import enginesmith
from enginesmith.backends.interface import CompileError, Problem
from enginesmith.backends.messages import without_noise
from enginesmith.builder.worker.build_process import KERNELS_SKIPPED
from enginesmith.core.compatibility import INTERFACE_CHANGED
from enginesmith.core.targets import Target
from enginesmith.doctor.diagnosis.explanation import explain
from enginesmith.doctor.graph.outline import Outline
from tests.support.builds import CASES, build, finding, needs_rtx, normal, save_graph

RTX = Target("tensorrt-rtx", "1.7")
STANDARD = Target("tensorrt", "11.1", "8.0")
NO_KERNEL = (
    "IBuilder::buildSerializedNetwork: Error Code 10: Internal Error (Could not find any "
    "implementation for node {ForeignNode[input.../encoder/layer.0/MatMul]}.)"
)


def explained(outline, text):
    return explain(CompileError([Problem(text)]), outline, RTX)


@pytest.fixture
def outline(tmp_path):
    text = """(float[n, 4] x) => (float[n, 2] y) {
        [input] a = Relu(x)
        ["/encoder/layer.0/MatMul"] y = MatMul(a, w)
    }"""
    return Outline(save_graph(tmp_path, text, w=normal(4, 2)))


def test_an_unknown_error_gets_its_node_with_types_and_shapes(outline):
    text = (
        "[x.cpp::f::48] Error Code 2: Internal Error (odd input at /encoder/layer.0/MatMul_3 "
        "In f at /_src/optimizer/x.cpp:48)"
    )
    (found,) = explained(outline, text)
    assert (found.code, found.op, found.scope) == ("build_failed", "MatMul", "encoder.layer.0")
    assert "'a' float32 [?, 4]; 'w' float32 [4, 2] (constant)" in found.message
    assert found.detail == "Internal Error (odd input at /encoder/layer.0/MatMul_3)"


def test_out_of_gpu_memory(outline):
    (found,) = explained(outline, "Error Code 1: Cuda Runtime (out of memory)")
    assert found.code == "out_of_memory"
    assert "profile" in str(found.fix)


def test_a_release_that_builds_int8_only_on_a_gpu(outline):
    text = (
        "IBuilder::buildSerializedNetwork: Error Code 1: Cuda Runtime "
        "(In generateForCurrent at /_src/runtime/core/cudaDeviceProfile.cpp:187)"
    )
    (found,) = explained(outline, text)
    assert (found.code, "needs a GPU" in found.message) == ("runtime_failed", True)


@needs_rtx
def test_an_output_with_no_type_is_named_and_its_fix_works(tmp_path):
    path = save_graph(tmp_path, "(float[n, 4] x) => (float[n, 4] y) { y = Relu(x) }")
    model = onnx.load(path)
    model.graph.output[0].ClearField("type")
    onnx.save(model, path)
    found = finding(build(tmp_path, path, "tensorrt"), "invalid_graph")
    assert "no type: 'y'" in found.message
    onnx.save(onnx.shape_inference.infer_shapes(model), path)
    assert build(tmp_path, path, "tensorrt").error is None


def test_an_output_declared_with_the_wrong_type(tmp_path):
    path = save_graph(tmp_path, "(float[n, 4] x) => (int32[n, 4] y) { y = Relu(x) }")
    assert "another type" in finding(build(tmp_path, path), "invalid_graph").message


def test_an_unnamed_layer_is_traced_to_its_node():
    text = "(Unnamed Layer* 9) [Recurrence]: IRecurrenceLayer must have inputs with same shape."
    (found,) = explained(Outline(CASES / "loop_growing_state.onnx"), text)
    assert (found.code, found.node) == ("loop_changes_shape", "decode_loop")


def test_onnxruntimes_source_lines_are_dropped():
    text = (
        "[ONNXRuntimeError] : 1 : FAIL : /onnxruntime_src/core/reshape_helper.h:47 "
        "onnxruntime::ReshapeHelper::ReshapeHelper(const onnxruntime::TensorShape&, bool) "
        "size == 4 was false."
    )
    assert without_noise(text) == "size == 4 was false."


def test_the_page_of_findings_lists_exactly_the_codes_in_use():
    made = re.compile(
        r'(?:"(?:error|warning|info)",|refusal\(|Cause\(|Unusable\(|_fail(?:ure)?\()\s*"(?!warning)(\w+)"'
        r'|\bcode(?:: str)? ?= ?"(\w+)"|not_onnx\(.*, "(\w+)"\)'
    )
    package = Path(enginesmith.__file__).parent
    files = [
        *package.glob("doctor/**/*.py"),
        *package.glob("builder/**/*.py"),
        *package.glob("tasks/*/build/*.py"),
        package / "catalog/queue.py",
        package / "core/targets.py",
        package / "pipeline/source.py",
    ]
    codes = {code for path in files for found in made.findall(path.read_text()) for code in found}
    # The pattern misses these.
    codes |= {INTERFACE_CHANGED, KERNELS_SKIPPED, "invalid_tokenizer", "examples_invalid"}
    page = (Path(__file__).parents[3] / "docs" / "findings.md").read_text()
    page = page[page.index("\n## ") :]
    assert set(re.findall(r"^\| `([a-z0-9_]+)` \|", page, re.MULTILINE)) == codes - {""}


def test_a_fused_range_is_reported_as_a_range(outline):
    (found,) = explain(CompileError([Problem(NO_KERNEL)], ["Unused Input: z"]), outline, STANDARD)
    assert (found.code, found.node) == ("build_failed", None)
    assert "from 'input' (Relu) to '/encoder/layer.0/MatMul' (MatMul" in found.message


def test_a_range_of_one_layer_names_its_node(outline):
    (found,) = explained(outline, NO_KERNEL.replace("input...", ""))
    assert found.node == "/encoder/layer.0/MatMul"


@pytest.mark.parametrize("name", ["/cyclegan/Conv", "blur.antialias", "mask/BroadcastTo:0"])
@pytest.mark.parametrize("layer", ["{}", "{}_12", "{{ForeignNode[{}]}}", "ONNXTRT_Broadcast + {}"])
def test_a_name_is_not_read_as_a_complaint(tmp_path, name, layer):
    text = f'(float[4] x) => (float[4] y) {{ a = Sin(x) ["{name}"] y = Relu(a) }}'
    said = f"Could not find any implementation for node {layer.format(name)}."
    (found,) = explained(Outline(save_graph(tmp_path, text)), said)
    assert (found.code, found.node) == ("build_failed", name)


def test_a_quantized_node_is_not_blamed_for_a_lack_of_memory(tmp_path):
    text = "(float[4] x, float s) => (int8[4] y) { [q] y = QuantizeLinear(x, s) }"
    said = "Could not find any implementation for node q due to insufficient workspace."
    assert explained(Outline(save_graph(tmp_path, text)), said)[0].code == "out_of_memory"


def test_a_lack_of_memory_is_read_from_the_warnings(outline):
    warning = "Skipping tactic 0 due to insufficient memory on requested size of 1700241408"
    failure = CompileError([Problem(NO_KERNEL), Problem("Assertion engine failed.")], [warning])
    (found,) = explain(failure, outline, STANDARD)
    assert (found.code, found.node) == ("out_of_memory", None)
    assert "from 'input'" in found.message
    assert "1700241408" in found.detail
    # Healthy builds skip kernels too, so the warning explains no other error.
    other = CompileError([Problem("K exceeds the maximum")], [warning])
    assert explain(other, outline, STANDARD)[0].code == "operator_limit"


def test_fp8_on_a_gpu_without_it(outline):
    text = "API Usage Error (Networks with FP8 Q/DQ layers require hardware with FP8 support.)"
    (found,) = explained(outline, text)
    assert (found.code, "8.9" in found.message) == ("unsupported_quantization", True)


@pytest.mark.parametrize(
    ("op", "text", "standard_has_it"),
    [
        ("Unique", "false", False),
        ("Compress", "false", False),
        ("ScatterND", "Attribute reduction is not supported.", False),
        ("NonZero", "false", True),
        ("ScatterElements", "Unsupported reduction type", True),
        ("RoiAlign", "ROIAlign plugin was not found in the plugin registry!", True),
        ("acme.EfficientNMS_TRT", "Plugin not found", True),
        ("GridSample", "nbDims == 4", False),
    ],
)
def test_advice_is_true_of_the_edition(tmp_path, op, text, standard_has_it):
    outline = Outline(save_graph(tmp_path, f"(float[4] x) => (float[4] y) {{ y = {op}(x) }}"))
    failure = CompileError([Problem(text)])
    on_rtx, on_standard = (str(explain(failure, outline, one)[0].fix) for one in (RTX, STANDARD))
    assert ("standard tensorrt" in on_rtx.lower()) == standard_has_it
    assert not re.search("RTX|standard TensorRT", on_standard, re.IGNORECASE)
