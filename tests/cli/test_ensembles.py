"""Ensembles become pipelines. benchmarks/sweeps/ensembles.py holds them against Triton itself."""

import asyncio
from random import Random

import numpy as np
import pytest

from enginesmith.cli.deployment.triton_models import TritonModels
from enginesmith.cli.deployment.triton_repository import NotServed
from enginesmith.cli.exits import Failure
from tests.cli.test_published import write
from tests.support import ensembles
from tests.support.ensembles import BROKEN, ODD, simple, step, unary
from tests.support.reference import Reference

X = np.arange(8, dtype=np.float32).reshape(2, 4)
SWAPPED = X[:, [0, 2, 1, 3]]


@pytest.fixture
def models(tmp_path):
    return TritonModels(
        write(tmp_path / "models", ensembles.MEMBERS | ensembles.ENSEMBLES), tmp_path
    )


class Model:
    """Runs an imported model here, as the service would. It first awaits `before` with its name."""

    def __init__(self, models, name, version=1, before=None, outputs=None):
        self.given = (models, name, version, before)
        self.outputs = outputs

    def options(self, outputs):
        return Model(*self.given, outputs)

    async def __call__(self, /, **inputs):
        models, name, version, before = self.given
        declared = models.read(name).versions[version]
        if before:
            await before(name)
        if declared.uses:
            exec(declared.model.read_text(), code := {})
            used = {one: Model(models, one, n, before) for one, n in declared.uses.items()}
            return await code["infer"](inputs, used)
        found = Reference(declared.model)(inputs)
        return {name: found[name] for name in self.outputs or found}


@pytest.mark.parametrize(
    ("name", "inputs", "outputs"),
    [
        ("chain", {"IN": X}, {"OUT": 3 * np.sin(X)}),
        ("older", {"IN": X}, {"OUT": 2 * X}),
        ("diamond", {"IN": X}, {"OUT": 3 * X - SWAPPED, "A": 3 * X}),
        ("uneven", {"IN": X}, {"OUT": SWAPPED - 3 * np.cos(X)}),
        ("nested", {"IN": X}, {"OUT": 6 * X}),
        ("names", {"IN": X}, {ODD: -X}),
        ("unbatched", {"IN": X[1]}, {"OUT": 15 * SWAPPED[1]}),
        ("lengths", {"IN": X}, {"OUT": X.sum(1, keepdims=True)}),
        ("optional", {"IN": X}, {"OUT": X + np.arange(1, 5, dtype=np.float32)}),
        ("optional", {"IN": X, "BY": X[1]}, {"OUT": X + X[1]}),
    ],
)
def test_the_code_gives_the_ensemble_s_answer(models, name, inputs, outputs):
    found = asyncio.run(Model(models, name)(**inputs))
    assert found.keys() == outputs.keys()
    for output, right in outputs.items():
        np.testing.assert_allclose(found[output], right, rtol=1e-5, strict=True)


def test_the_code_is_plain(models):
    assert models.read("diamond").versions[1].model.read_text().splitlines()[2:] == [
        "import asyncio",
        "",
        'INPUTS = {"IN": "FP32[-1,4]"}',
        'OUTPUTS = {"OUT": "FP32[-1,4]", "A": "FP32[-1,4]"}',
        "",
        "",
        "async def infer(inputs, models):",
        "    from_times, from_square = await asyncio.gather(",
        '        models["times"](x=inputs["IN"]),',
        '        models["square"](x=inputs["IN"].reshape([-1, 2, 2])),',
        "    )",
        '    from_minus = await models["minus"](',
        '        left=from_times["y"],',
        '        right=from_square["y"].reshape([-1, 4]),',
        "    )",
        '    return {"OUT": from_minus["y"], "A": from_times["y"]}',
    ]


@pytest.mark.parametrize("name", ["diamond", "uneven"])
def test_a_step_waits_only_for_its_own_inputs(models, name):
    started = asyncio.Event()

    async def before(model):
        if model == "times":
            started.set()
        elif model == "square":
            await started.wait()

    assert "OUT" in asyncio.run(asyncio.wait_for(Model(models, name, 1, before)(IN=X), 60))


def test_every_step_of_any_graph_runs_once(models, tmp_path):
    random, called = Random(1), []

    async def before(model):
        called.append(model)
        await asyncio.sleep(random.random() / 1000)

    for number in range(25):
        steps, outputs = ensembles.random_steps(random, random.randint(2, 8))
        write(tmp_path / "models", simple(name := f"random{number}", steps, outputs))
        called.clear()
        assert sorted(asyncio.run(Model(models, name, 1, before)(IN=X))) == outputs
        assert sorted(called[1:]) == sorted(one.split('"')[1] for one in steps)


@pytest.mark.parametrize(
    ("problem", "steps"), [*BROKEN.items(), ("no model of", [unary("../models", "IN", "OUT")])]
)
def test_a_broken_ensemble_is_explained(models, tmp_path, problem, steps):
    write(tmp_path / "models", simple("broken", steps))
    assert isinstance(error := models.read("broken"), Failure)
    assert problem in str(error)


@pytest.mark.parametrize(
    ("advice", "first"),
    [
        ("Its step 'code' is not imported", unary("code", "IN", "A")),
        ("Its step 'square' takes sequences", unary("square", "IN", "A")),
        (r"no tensor named 'x\n'", step("times", {"x\n": "IN"}, {"y": "A"})),
        ("two versions of 'times'", unary("times", "IN", "A", version=2)),
    ],
)
def test_what_a_pipeline_cannot_do_is_skipped_with_advice(models, tmp_path, advice, first):
    files = {"code/1/model.py": b"", "square/config.pbtxt": b"sequence_batching {}"}
    write(tmp_path / "models", files | simple("other", [first, unary("times", "A", "OUT")]))
    assert isinstance(error := models.read("other"), NotServed)
    assert advice in str(error)
