"""Builds share a device where they fit, and none harms another."""

import signal
from dataclasses import replace

from enginesmith.builder.worker.overlap import Need, Room
from tests.support.models import scale
from tests.support.operations import NO_GPU, factor_of, held_build
from tests.support.service import Service


def test_a_build_joins_only_where_it_fits_and_no_timing_decides():
    room, running, new = Room(builds=3, memory_bytes=10), Need("a", 4, False), Need("b", 6, False)
    assert room.admits(new, [running])
    assert not replace(room, builds=1).admits(new, [running])
    for change in ({"memory_bytes": 7}, {"is_timed": True}, {"model": "a"}):
        assert not room.admits(replace(new, **change), [running])
    assert not room.admits(new, [replace(running, is_timed=True)])


def test_a_hang_or_an_abort_holds_up_no_other_build(tmp_path, database_url):
    settings = {"builds_at_once": 3, "build_memory_mb": 2**16, "database_url": database_url}
    with Service(tmp_path, environment=NO_GPU, **settings) as service, held_build(service) as first:
        (child,) = service.children("steps.main")
        with held_build(service) as second:
            assert factor_of(service, service.deploy(scale(3))["model"]) == 3
            timed = service.upload(scale(4), wait=False, precision="auto").json()["build"]
            child.send_signal(signal.SIGABRT)
            assert service.finished(first["id"])["findings"][0]["code"] == "build_crashed"
            states = [service.build(build["id"])["state"] for build in (second, timed)]
            assert states == ["running", "queued"]
        assert service.finished(timed["id"])["state"] == "succeeded"
        assert "Traceback" not in service.log
