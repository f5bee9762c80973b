"""A new task takes one folder, and one line in the registry."""

import os
import shutil
import subprocess
import sys

import onnx

from tests.support.models import scale
from tests.support.operations import NO_GPU
from tests.support.programs import ROOT
from tests.support.service import Service, refusal

FOLDER = {
    "options.py": """
from dataclasses import dataclass
from enginesmith.core.options.declaration import OptionGroup

@dataclass(frozen=True)
class OPTIONS(OptionGroup):
    TASKS = {"total": "Add up each row"}
""",
    "spec.py": """
from dataclasses import dataclass
from msgspec import Struct
from enginesmith.tasks.family import Family

@dataclass
class Totalled:
    output: str

class Parameters(Struct):
    start: float | None = None

FAMILY = Family("totals", "adds up rows", Totalled, Parameters, shown_as="totalled")
""",
    "build/steps.py": """
from enginesmith.tasks.building import TaskBuild
from enginesmith.tasks.totals.spec import FAMILY, Totalled

class BUILD(TaskBuild):
    @staticmethod
    def claims(job):
        return job.options.task == "total"

    def describe(self, signature, space):
        return FAMILY.mark(signature, Totalled(signature.outputs[0].name))
""",
    "serve/server.py": """
from enginesmith.tasks.serving import TaskServer
from enginesmith.tasks.totals.spec import FAMILY

class SERVER(TaskServer):
    async def prepare(self, request, jpegs):
        async def finish(answer):
            rows = answer.outputs[FAMILY.stored(self.signature).output]
            answer.fields["totals"] = (rows.sum(1) + request.parameters.get("start", 0)).tolist()

        prepared = await super().prepare(request, jpegs)
        prepared.finish = finish
        return prepared
""",
}


def test_a_new_family_is_built_and_served_on_each_protocol(tmp_path):
    for folder in ("app", "migrations"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    tasks = tmp_path / "app" / "enginesmith" / "tasks"
    for name, source in FOLDER.items():
        (path := tasks / "totals" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
    registry = tasks / "__init__.py"
    registry.write_text(registry.read_text().replace("FAMILIES = (", 'FAMILIES = ("totals",'))

    environment = NO_GPU | {"PYTHONPATH": str(tmp_path / "app")}
    with Service(tmp_path / "service", environment=environment) as service:
        build = service.deploy(scale(2), task="total", name="sums")
        # An upload from a folder asks each family, and this one reads no library's files.
        (plain := tmp_path / "plain").mkdir()
        onnx.save(scale(2), plain / "model.onnx")
        upload = [sys.executable, "-m", "enginesmith", "upload", plain, "--url", service.url]
        subprocess.run(upload, env=os.environ | environment | {"no_proxy": "*"}, check=True)
        rows = {"x": [[1, 2, 3, 4]]}
        tensor = {"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [1, 2, 3, 4]}
        body = {"inputs": [tensor], "parameters": {"start": 100}}
        assert service.infer("sums", rows, start=1).json()["totals"] == [21]
        assert service.http.post("/v2/models/sums/infer", json=body).json()["totals"] == [120]
        assert "adds up rows" in refusal(service.infer("plain", rows, start=1), 422)
    assert build["totalled"] == {"output": "y"}
