"""A Triton model repository, as teams have them."""

import pytest

from enginesmith.cli.deployment.triton_repository import read_triton_model
from enginesmith.cli.exits import Failure
from enginesmith.core.profiles import Range
from enginesmith.options.parsing import parse_options
from tests.cli.test_commands import run_on
from tests.cli.test_published import write
from tests.support.ensembles import simple, step, unary
from tests.support.models import accumulator, scale
from tests.support.operations import NO_GPU, factor_of
from tests.support.service import Service, output

TENSORS = b"""
input [{ name: "x" data_type: TYPE_FP32 dims: [4] }]
output [{ name: "y" data_type: TYPE_FP32 dims: [4] label_filename: "labels.txt" }]
"""
REPOSITORY = {
    "bare/1/model.onnx": scale(1),
    "bare/3/model.onnx/model.onnx": scale(3),
    "broken/config.pbtxt": b'name: "broken"\nmax_batch_sise: 8',
    **simple("chain", [unary("net", "A", "OUT", version=2), unary("bare", "IN", "A")], batch=6),
    "code/1/model.py": b"",
    "net/config.pbtxt": b"""\xef\xbb\xbfname: "net"  # A comment.\r
        platform: "onnxruntime_onnx"
        max_batch_size: 6
        default_model_filename: "net.onnx"
        version_policy: { specific { versions: [2, 5] } }
        instance_group [{ count: 2 }]
        optimization { execution_accelerators { gpu_execution_accelerator: [{
            name: "tensorrt"
            parameters { key: "precision_mode" value: "FP16" }
            parameters { key: "max_workspace_size_bytes" value: "1073741824" }
        }] } }"""
    + TENSORS,
    "net/labels.txt": b"a\r\nb\r\nc\r\nd\r\n",
    **{f"net/{number}/net.onnx": scale(number) for number in (2, 5, 7)},
    **simple("outer", [step("chain", {"IN": "IN"}, {"OUT": "OUT"})], batch=6),
    "plan/config.pbtxt": b'platform: "tensorrt_plan"',
    "plan/1/model.plan": b"",
    "shaped/config.pbtxt": b"""max_batch_size: 8
        optimization { execution_accelerators { gpu_execution_accelerator: [{
            name: "tensorrt"
            parameters { key: "trt_profile_min_shapes" value: "x:1x2" }
            parameters { key: "trt_profile_opt_shapes" value: "x:2x4" }
            parameters { key: "trt_profile_max_shapes" value: "x:8x9" }
        }] } }""",
    "shaped/1/model.onnx": scale(2, "N, L"),
    "stream/config.pbtxt": b"""sequence_batching {
        state [{ input_name: "total" output_name: "next_total" data_type: TYPE_FP32 }] }""",
    "stream/1/model.onnx": accumulator(),
    "unnamed/config.pbtxt": b"max_batch_size: 3",
    "unnamed/1/model.onnx": scale(2, "?, 4"),
}


def test_a_repository_is_imported_once_with_its_settings(tmp_path):
    folder = write(tmp_path / "repository", REPOSITORY)
    with Service(tmp_path / "service", environment=NO_GPU, pipelines=True) as service:

        def run(*flags):
            return run_on(service.url, "import", folder, *flags, "--json", status=1)["steps"]

        def first_build(name):
            return service.http.get(f"/models/{name}").json()["builds"][-1]

        plan = run("--dry-run", "--save-pipelines", tmp_path / "code")
        assert service.http.get("/models").json()["items"] == []
        assert run() == plan
        assert [f"{one['model']} {one['action']}" for one in plan] == [
            *("bare upload", "bare omit", "broken read"),
            *("net upload", "net upload", "net omit", "net omit"),
            *("chain upload", "chain omit", "code skip", "outer upload", "plan skip"),
            *("shaped upload", "stream upload", "unnamed upload"),
        ]
        (broken,) = (one["error"] for one in plan if one["error"])
        assert "broken/config.pbtxt:2:" in broken
        assert "ONNX file" in plan[11]["reason"]

        assert [factor_of(service, "bare"), factor_of(service, "net")] == [3, 5]
        assert factor_of(service, "net", version=2) == 2
        net = first_build("net")
        assert (net["precision"], net["options"]["workspace_mb"]) == ("fp16", 1024)
        assert net["labels"] == {"y": 4}
        for name, most in (("net", [6, 4]), ("shaped", [8, 9]), ("unnamed", [3, 4])):
            assert first_build(name)["profiles"]["default"]["x"]["max"] == most
        assert output(service.infer("outer", {"IN": [[1, 2, 3, 4]]}), "OUT")[0, 1] == 2 * 3 * 2
        code = service.http.get("/models/chain/versions/1/file").content
        assert code == (tmp_path / "code" / "chain.py").read_bytes()
        started = service.infer("stream", {"x": [[2, 0]]}, sequence_id=1, sequence_start=True)
        assert output(started)[0, 0] == 2

        events = service.http.get("/events").json()
        assert "upload" not in {one["action"] for one in run()}
        assert service.http.get("/events").json() == events
        write(folder, {"bare/3/model.onnx/model.onnx": scale(4)})
        (folder / "chain" / "2").mkdir()
        changed = run_on(service.url, "import", folder / "chain", "--json", status=1)["steps"]
        errors = {one["model"]: one["error"] for one in changed if one["error"]}
        assert "higher number" in errors["bare"]
        assert errors["chain"] == "Skipped, as it uses 'bare', which failed."
        write(
            folder, {"bare/2/model.onnx": scale(2), "bare/config.pbtxt": b"version_policy {all{}}"}
        )
        late = run_on(service.url, "import", folder / "bare", "--dry-run", "--json", status=1)
        assert "has version 3, so it cannot take version 2" in late["steps"][1]["error"]


def test_an_ensemble_waits_for_a_server_with_pipelines(service, tmp_path):
    folder = write(tmp_path, REPOSITORY) / "chain"
    last = run_on(service.url, "import", folder, "--dry-run", "--json")["steps"][-1]
    assert (last["model"], last["action"]) == ("chain", "skip")
    assert "ENGINESMITH_PIPELINES=true" in last["reason"]


@pytest.mark.parametrize(
    ("files", "problem"),
    [
        ({"1/model.onnx": b""}, "1/model.onnx: .*empty"),
        ({"1/model.onnx": b"version https://git-lfs.github.com/spec/v1"}, "1/model.onnx: .*LFS"),
        ({"1/model.onnx": scale()}, "labels.txt is missing"),
        ({"1/model.onnx": scale(), "labels.txt": b""}, "labels.txt: .*empty"),
        ({"1/model.onnx": scale(), "1700000000/model.onnx": scale()}, "1700000000: versions go"),
    ],
)
def test_a_broken_file_is_named(tmp_path, files, problem):
    write(tmp_path, {"config.pbtxt": b"max_batch_size: 8" + TENSORS, **files})
    with pytest.raises(Failure, match=problem):
        read_triton_model(tmp_path)


@pytest.mark.parametrize(("classes", "taken"), [(2, None), (-1, None), (3, "sex.txt")])
def test_no_output_gets_the_labels_of_another(tmp_path, classes, taken):
    config = f"""output [{{ name: "sex" dims: [2] label_filename: "sex.txt" }},
        {{ name: "hat" dims: [{classes}, 1] label_filename: "hat.txt" }}]"""
    files = {"config.pbtxt": config.encode(), "1/model.onnx": scale(), "sex.txt": b"f\nm"}
    model = read_triton_model(write(tmp_path, files))
    assert model.versions[1].files == ({"labels": tmp_path / taken} if taken else {})
    left_out = [note.split()[1] for note in model.notes]
    assert left_out == (["hat.txt:"] if taken else ["sex.txt:", "hat.txt:"])


def test_an_old_plan_does_not_hide_the_onnx_file_after_it(tmp_path):
    files = {"config.pbtxt": b"version_policy {all{}}", "1/model.plan": b""}
    model = read_triton_model(write(tmp_path, files | {"2/model.onnx": scale()}))
    assert list(model.versions) == [2]
    assert [note[:18] for note in model.notes] == ["version 1: A .plan"]


@pytest.mark.parametrize(
    ("shape", "most", "dims", "profile", "note"),
    [
        ("N, 3, H, W", 4, [3, 1536, -1], {"N": (1, 4, 4), "H": (1536,) * 3}, ""),
        ("N, L", 0, [1, 1024], {"N": (1, 1, 1), "L": (1024,) * 3}, ""),
        ("N, ?", 2, [1024], Range((1, 1024), (2, 1024), (2, 1024)), ""),
        ("N, L, L", 2, [5, 7], Range((1, 5, 7), (2, 5, 7), (2, 5, 7)), ""),
        ("N, ?, ?", 2, [5, -1], {"N": (1, 2, 2)}, "no name of its own"),
        ("N, L, L", 2, [5, -1], {"N": (1, 2, 2)}, "no name of its own"),
        ("N, 4", 2, [-1, 4], {"N": (1, 2, 2)}, ""),
        ("N, 4", 0, [-1, 4], {}, "up to 32 rows"),
    ],
)
def test_the_sizes_that_a_config_fixes_are_in_the_profile(
    tmp_path, shape, most, dims, profile, note
):
    config = f'max_batch_size: {most} input {{ name: "x" dims: {dims} }}'.encode()
    write(tmp_path, {"config.pbtxt": config, "1/model.onnx": scale(2, shape)})
    model = read_triton_model(tmp_path)
    options = parse_options(model.versions[1].fields)
    assert (options.profiles["default"]["x"] if options.profiles else options.dims) == profile
    assert [note in one for one in model.notes] == [True] * bool(note)


@pytest.mark.parametrize(
    ("config", "falls_back"),
    [(b"", True), (b'backend: "onnxruntime"', True), (b'platform: "tensorrt_plan"', False)],
)
def test_what_ran_on_onnx_runtime_may_stay_there(tmp_path, config, falls_back):
    write(tmp_path, {"config.pbtxt": config, "1/model.onnx": scale()})
    assert parse_options(read_triton_model(tmp_path).versions[1].fields).fallback == falls_back


@pytest.mark.parametrize(
    ("model", "config", "dims"),
    [
        (
            scale(2, "N, H, W"),
            b'max_batch_size: 1 input { name: "x" dims: [6] reshape { shape: [2, 3] } }',
            "H=2:2:2,N=1:1:1,W=3:3:3",
        ),
        (
            accumulator(),
            b"""input { name: "x" dims: [1, 2] } sequence_batching {
                state { input_name: "total" output_name: "next_total" dims: [1, 1, 2] } }""",
            "N=1:1:1",
        ),
    ],
    ids=["reshape", "state"],
)
def test_a_reshape_and_a_state_fix_sizes_too(tmp_path, model, config, dims):
    write(tmp_path, {"config.pbtxt": config, "1/model.onnx": model})
    assert read_triton_model(tmp_path).versions[1].fields["dims"] == dims


def test_sequences_with_no_state_are_told(tmp_path):
    write(tmp_path, {"config.pbtxt": b"sequence_batching {}", "1/model.onnx": scale()})
    assert "no sequence_id" in read_triton_model(tmp_path).notes[0]
