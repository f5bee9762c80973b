"""Engines from another TensorRT or GPU."""

import json
import sqlite3
from contextlib import closing

import pytest

from tests.support.models import scale
from tests.support.operations import factor_of, serving
from tests.support.service import Service, eventually

pytestmark = pytest.mark.gpu


def test_engines_for_another_tensorrt_or_gpu_are_rebuilt_at_the_start(tmp_path):
    foreign = {"upgraded": {"version": "0.9.0"}, "moved": {"gpu_model": "Another GPU"}}
    with Service(tmp_path) as service:
        target, _ = (service.deploy(scale(), name=name)["runtime"] for name in foreign)
        assert target["gpu_model"] == service.http.get("/system").json()["gpus"][0]["name"]
        service.stop()
        with closing(sqlite3.connect(service.data_dir / "enginesmith.db")) as database, database:
            for name, change in foreign.items():
                edit = "UPDATE builds SET target = ?, reuse_key = NULL WHERE model = ?"
                database.execute(edit, (json.dumps(target | change), name))

        service.start()
        for name in foreign:
            eventually(lambda name=name: serving(service, name)["state"] == "ready")
            assert factor_of(service, name) == 2
            new, _ = service.http.get(f"/models/{name}").json()["builds"]
            assert (new["runtime"], new["verification"]["passed"]) == (target, True)
            assert serving(service, name)["build"] == new["id"]
