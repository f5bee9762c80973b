"""/metrics, as Prometheus reads it."""

from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from enginesmith.api.routes.metrics import _Snapshot
from enginesmith.core.targets import Gpu
from enginesmith.ipc.control_messages import HostStatus, LoadedEngine
from tests.support import models
from tests.support.postgres import Postgres
from tests.support.service import Service, eventually, output, refusal

ROW = [1, 2, 3, 4]


class Scrape:
    def __init__(self, text):
        families = text_string_to_metric_families(text)
        self.samples = [sample for family in families for sample in family.samples]
        series = [(sample.name, *sample.labels.items()) for sample in self.samples]
        assert len(set(series)) == len(series)

    def __call__(self, name, **labels):
        """The sum of the series that have these labels, or None if there are none."""
        values = [
            sample.value
            for sample in self.samples
            if sample.name == f"enginesmith_{name}" and labels.items() <= sample.labels.items()
        ]
        return sum(values) if values else None


def scrape(client):
    response = client.get("/metrics")
    assert response.headers["content-type"].startswith("text/plain; version=0.0.4")
    return Scrape(response.text)


def client_for_each_process(service):
    clients = {}

    def connect():
        client = service.client()
        port = client.get("/health/live").extensions["network_stream"].get_extra_info("client_addr")
        (owner,) = (
            process.pid
            for process in service.children("api.main")
            if any(link.raddr == port for link in process.net_connections())
        )
        if clients.setdefault(owner, client) is not client:
            client.close()
        return len(clients) == 2

    eventually(connect)
    return list(clients.values())


def test_counts_are_totals_of_both_api_processes(service):
    model = service.deploy(models.scale())["model"]
    before = scrape(service.http)
    assert before("requests_total", model=model) == 0
    first, second = client_for_each_process(service)
    with_five = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [5, 4], "data": ROW * 5}]}
    for _ in range(3):
        output(service.infer(model, {"x": [ROW]}, first))
    for _ in range(2):
        assert second.post(f"/v2/models/{model}/infer", json=with_five).status_code == 200
    for client in (first, second):
        refusal(service.infer(model, {"x": [[1]]}, client), 422, "shape_outside_profile")
        refusal(service.infer("absent", {"x": [ROW]}, client), 404)

    for client in (first, second):
        value, ours = scrape(client), {"model": model, "version": "1"}
        assert value("requests_total", **ours) == 5
        assert value("rows_total", **ours) == 13
        assert value("profile_requests_total", **ours, profile="default") == 5
        assert value("request_errors_total", **ours, code="shape_outside_profile") == 2
        assert value("request_errors_total", model="absent") is None
        for status in ("404", "422"):
            earlier = before("http_responses_total", status=status) or 0
            assert value("http_responses_total", status=status) == earlier + 2
        for part in ("request", "queue", "compute"):
            assert value(f"{part}_seconds_count", **ours) == 5
        assert value("request_seconds_sum", **ours) > value("compute_seconds_sum", **ours) > 0
        sizes = [value("batch_size_bucket", **ours, le=le) for le in ("1.0", "4.0", "8.0", "+Inf")]
        assert sizes == [3, 3, 5, 5]
        assert value("batch_size_sum", **ours) == 13
        assert value("engine_memory_bytes", **ours, device="cpu") > 0
        assert value("version_state", **ours, state="ready") == 1
        assert value("builds", state="succeeded") >= 1
        client.close()

    service.http.delete(f"/models/{model}")
    assert scrape(service.http)("requests_total", model=model) is None


def test_a_runner_restart_is_counted(service):
    model = service.deploy(models.scale())["model"]
    before = scrape(service.http)("runner_restarts_total")
    service.runner(model).kill()
    eventually(lambda: scrape(service.http)("runner_restarts_total") == before + 1)


def test_it_answers_while_the_database_is_away(tmp_path):
    with Postgres() as database, Service(tmp_path, database_url=database.new_database()) as service:
        model = service.deploy(models.scale(), backend="onnxruntime")["model"]
        value = scrape(service.http)
        assert value("database_up") == value("builds", state="succeeded") == 1
        assert value("builds", state="queued") == 0
        database.stop()
        output(service.infer(model, {"x": [ROW]}))
        value = scrape(service.http)
        assert (value("database_up"), value("builds")) == (0, None)
        assert value("requests_total", model=model) == 1


def test_memory_is_summed_by_gpu_and_by_version():
    gpus = [Gpu(index, f"GPU-{index}", "H100", "9.0", 1000) for index in (0, 1)]
    engines = [
        LoadedEngine("a", 1, "old", "retiring", 0, 10, None),
        LoadedEngine("a", 1, "new", "ready", 0, 20, None),
        LoadedEngine("b", 1, "other", "ready", None, 400, None),
    ]
    snapshot = _Snapshot(HostStatus(engines, {}, {}, 0), {}, gpus, None)
    value = Scrape(generate_latest(snapshot).decode())
    assert value("engine_memory_bytes", model="a", device="gpu0") == 30
    assert [value("gpu_memory_engines_bytes", gpu=gpu) for gpu in "01"] == [30, 0]
    assert value("gpu_memory_total_bytes", uuid="GPU-1") == 1000
