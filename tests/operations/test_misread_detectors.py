"""A data folder as 0.2.0 left it, with detectors that it took for others of their shape."""

import shutil

from tests.operations.make_misread_detectors import ARCHIVE, models
from tests.operations.make_release import ADMIN
from tests.support.detectors import scene
from tests.support.operations import NO_GPU
from tests.support.pictures import send_pictures
from tests.support.service import Service, eventually

PICTURE = scene((400, 200), red=(50, 50, 150, 150))


def test_they_are_warned_of_and_answer_as_before_until_they_are_rebuilt(tmp_path):
    shutil.unpack_archive(ARCHIVE, tmp_path / "data")
    with Service(tmp_path, environment=NO_GPU, admin_keys=ADMIN) as service:

        def warnings(name):
            return service.http.get(f"/models/{name}").json()["warnings"]

        def answer(name):
            return send_pictures(service, name, PICTURE).json()["detections"][0]

        for layout in ("rtdetr", "detr_sigmoid", "yolox"):
            (warning,) = eventually(lambda layout=layout: warnings(layout))
            assert f"boxes={layout}" in warning["fix"]
        assert warnings("segment") == []

        for name in ("detr_sigmoid", "segment"):
            before = answer(name)
            service.deploy(models()[name], path=f"/models/{name}/refit")
            assert answer(name) == before != []
        assert "mask" not in before[0]
        eventually(lambda: len(warnings("detr_sigmoid")) == 2)

        path = "/models/rtdetr/versions/1/builds?wait=true"
        service.http.post(path, json={"boxes": "rtdetr"}).raise_for_status()
        assert answer("rtdetr")[0]["box"] == [180, 60, 300, 140]
        assert warnings("rtdetr") == []
