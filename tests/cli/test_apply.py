"""Deploying from CI: if_changed, tags, a version's number, and models.toml."""

import onnx
import pytest

from tests.cli.test_commands import run_on
from tests.support.models import graph, scale
from tests.support.operations import NO_GPU, factor_of
from tests.support.service import Service, refusal


def test_an_equal_upload_gives_the_newest_version(service):
    first = service.deploy(scale(2), tags='\ufeff{"commit": "3f2a"}\r\n', dims="N=1:2:4")
    name = first["model"]

    def upload(model, **fields):
        response = service.upload(model, name=name, if_changed=" True", **fields)
        return response.status_code, response.json()["version"], response.json()["changed"]

    assert upload(scale(2), dims="N = 1:2:4", tags='{"commit": "later"}') == (200, 1, False)
    assert upload(scale(2), dims="N=1:2:4", wait=False) == (200, 1, False)
    assert upload(scale(2)) == (201, 2, True)
    assert upload(scale(2), dims="N=1:2:4", version="7") == (201, 7, True)
    versions = service.http.get(f"/models/{name}").json()["versions"]
    assert [one["tags"] for one in versions] == [{"commit": "3f2a"}, {}, {}]
    refusal(service.upload(scale(2), name=name, version="7"), 409, "version_taken")


@pytest.mark.parametrize(
    "fields",
    [
        {"tags": "commit=3f2a"},
        {"tags": '{"n": 1}'},
        {"tags": '{"a b": "c"}'},
        {"tags": '{"a": "\\u0000"}'},
        {"tags": f'{{"a": "{"x" * 257}"}}'},
        {"version": "0"},
        {"version": "1" * 10},
        {"if_changed": "maybe"},
    ],
)
def test_wrong_fields_are_named(service, fields):
    assert f"'{next(iter(fields))}'" in refusal(
        service.upload(scale(), **fields), 422, "invalid_option"
    )


def test_apply_plans_changes_once_and_deletes_only_when_asked(tmp_path):
    folder = tmp_path / "repository"
    folder.mkdir()
    manifest = folder / "models.toml"
    onnx.save(scale(2), folder / "a.onnx")
    onnx.save(scale(3), folder / "b.onnx")
    (folder / "labels.txt").write_text("a\nb\nc\nd")
    text = """\ufeff[models.a]\r
        file = "a.onnx"
        labels = "labels.txt"
        dims = {N = [1, 2, 4]}
        fallback = false
        keep_loaded = true
        tags = {team = "search"}
        [models."b.2"]
        file = "b.onnx"
    """
    manifest.write_text(text)
    with Service(tmp_path / "service", environment=NO_GPU) as service:

        def apply(*flags, status=0):
            steps = run_on(service.url, "apply", manifest, *flags, "--json", status=status)["steps"]
            return [f"{s['model']} {'failed' if s['error'] else s['action']}" for s in steps]

        def events():
            return len(service.http.get("/events").json()["items"])

        service.deploy(scale(2), name="old")
        plan = ["a upload", "a set", "b.2 upload", "old leave"]
        assert (apply("--dry-run"), events()) == (plan, 1)
        assert apply("--tag", "commit=3f2a") == plan
        model = service.http.get("/models/a").json()
        assert model["versions"][0]["tags"] == {"team": "search", "commit": "3f2a"}
        assert (model["keep_loaded"], factor_of(service, "b.2")) == (True, 3)
        assert (apply(), events()) == (["a keep", "b.2 keep", "old leave"], 4)
        again = run_on(service.url, "upload", folder / "b.onnx", "--name", "b.2", "--if-changed")
        assert "nothing changed" in again.stdout

        onnx.save(graph("g (float[N] x) => (float[N] y) { y = Nonsense(x) }"), folder / "a.onnx")
        manifest.write_text(text + 'batching = "off"')
        shown = run_on(service.url, "apply", manifest, "--dry-run").stdout
        assert "version 1 differs: file" in shown
        assert "version 1 differs: batching" in shown
        assert apply("--prune", status=1) == ["a failed", "b.2 upload", "old delete"]
        assert factor_of(service, "a") == 2
        refusal(service.http.get("/models/old"), 404)


def test_a_deployment_says_when_its_version_is_not_live(service, tmp_path):
    name = service.deploy(scale(2))["model"]
    service.deploy(scale(3), name=name, stage="true")
    onnx.save(scale(3), file := tmp_path / "a.onnx")
    (manifest := tmp_path / "models.toml").write_text(f'[models."{name}"]\nfile = "a.onnx"')

    def notes():
        steps = run_on(service.url, "apply", manifest, "--dry-run", "--json")["steps"]
        return [step["reason"].split(";")[0] for step in steps if step["action"] == "note"]

    assert notes() == ["it is not live, as it is staged"]
    again = run_on(service.url, "upload", file, "--name", name, "--if-changed")
    assert "It is staged" in again.stderr
    service.http.patch(f"/models/{name}", json={"live_version": 2})
    assert notes() == []
    onnx.save(scale(4), file)
    assert notes() == ["it is not live, as version 2 is pinned"]


def test_the_plan_fails_for_a_live_version_that_cannot_exist(service, tmp_path):
    name = service.deploy(scale(2))["model"]
    onnx.save(scale(2), file := tmp_path / "a.onnx")
    manifest = tmp_path / "models.toml"
    manifest.write_text(f'[models."{name}"]\nfile = "a.onnx"\nlive_version = 2')
    plan = run_on(service.url, "apply", manifest, "--dry-run", "--json", status=1)
    errors = [step["error"] for step in plan["steps"] if step["error"]]
    assert errors == ["It has no version 2 to make live."]
    onnx.save(scale(3), file)
    run_on(service.url, "apply", manifest)
    model = service.http.get(f"/models/{name}").json()
    assert (model["live_version"], model["pinned"]) == (2, True)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[models.a", "is not TOML"),
        ('[model.a]\nfile = "a.onnx"', "must hold 'models'"),
        ('[models.a.b]\nfile = "a.onnx"', "Quote a name"),
        ('[models.a]\nfile = "missing.onnx"', "does not exist"),
        ('[models.a]\nfile = "a.onnx"\nprecison = "fp16"', "Did you mean 'precision'"),
        ('[models.a]\nfile = "a.onnx"\nprecision = "int8"', "sample"),
        ('[models.a]\nfile = "a.onnx"\nreplicas = "two"', "'replicas': Expected `int`"),
        ('[models.a]\nFile = "a.onnx"\nreplicas = 0', "'replicas': Expected `int` >= 1"),
        ('[models.a]\nfile = "a.onnx"\nlabels = ["a"]', "'labels' takes the path"),
        ("[models]", "delete them all"),
    ],
)
def test_a_wrong_file_changes_nothing(service, tmp_path, text, cause):
    onnx.save(scale(), tmp_path / "a.onnx")
    (tmp_path / "models.toml").write_text(text)
    done = run_on(service.url, "apply", tmp_path / "models.toml", "--prune", status=2)
    assert cause in " ".join(done.stderr.split())
