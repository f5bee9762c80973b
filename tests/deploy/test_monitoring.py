"""docker/monitoring, on a real Prometheus."""

import json
import re
import shutil
import subprocess
from contextlib import suppress

import httpx
import pytest
import yaml

from tests.api.routes.test_metrics import scrape
from tests.operations.error_codes import error_codes
from tests.support import missing
from tests.support.models import scale
from tests.support.operations import ONES
from tests.support.programs import ROOT, free_ports, server
from tests.support.service import eventually

FILES = ROOT / "docker" / "monitoring"
DASHBOARD = json.loads((FILES / "dashboard.json").read_text())
(GROUP,) = yaml.safe_load((FILES / "alerts.yml").read_text())["groups"]
RULES = {rule["alert"].removeprefix("Enginesmith"): rule for rule in GROUP["rules"]}

V1, V2 = 'model="m", version="1"', 'model="m", version="2"'
OTHER_HOST = 'instance="b", job="enginesmith"'
GONE = "1x10 stale"
HEALTHY = {
    "up{}": "1x40",
    "enginesmith_database_up{}": "1x40",
    f"enginesmith_live_version{{{V1}}}": "1x40",
    f"enginesmith_live_version{{{V1}, {OTHER_HOST}}}": "1x40",
    f'enginesmith_version_state{{{V1}, state="ready"}}': "1x40",
    f'enginesmith_version_state{{{V2}, state="unavailable"}}': "1x40",
    f"enginesmith_requests_total{{{V1}}}": "0+1000x40",
    f'enginesmith_request_errors_total{{{V1}, code="wrong_type"}}': "0+500x40",
    f'enginesmith_request_errors_total{{{V1}, code="runner_lost"}}': "0+5x40",
    f'enginesmith_queue_seconds_bucket{{{V1}, le="1.0"}}': "0+1000x40",
    f'enginesmith_queue_seconds_bucket{{{V1}, le="2.5"}}': "0+1000x40",
    f'enginesmith_queue_seconds_bucket{{{V1}, le="+Inf"}}': "0+1000x40",
    'enginesmith_http_responses_total{status="429"}': "0x30 9x10",
    "enginesmith_runner_restarts_total{}": "0x30 2x10",
    'enginesmith_builds{state="queued"}': "3x40",
    'enginesmith_builds{state="running"}': "1x40",
}
UNAVAILABLE = {f'enginesmith_version_state{{{V1}, state="unavailable"}}': "_x10 1x30"}
NOT_LIVE = {f"enginesmith_live_version{{{V1}}}": GONE}
# What differs from HEALTHY, minute by minute, and the one alert that then fires.
SITUATIONS = [
    ({}, None),
    (NOT_LIVE, None),  # As after a deletion.
    ({"up{}": "0x40"}, "HostDown"),
    (UNAVAILABLE, "ModelNotServing"),
    (UNAVAILABLE | NOT_LIVE, "ModelNotServing"),
    (
        {
            f"enginesmith_requests_total{{{V1}}}": "0x40",
            f'enginesmith_request_errors_total{{{V1}, code="wrong_type"}}': "0x40",
        },
        "RequestsFailing",
    ),
    (
        {f'enginesmith_request_errors_total{{{V1}, code="runner_lost"}}': "0+20x40"},
        "RequestsFailing",
    ),
    ({'enginesmith_http_responses_total{status="429"}': "0+1x40"}, "Overloaded"),
    ({f'enginesmith_queue_seconds_bucket{{{V1}, le="1.0"}}': "0+900x40"}, "QueueSlow"),
    ({"enginesmith_runner_restarts_total{}": "0x30 3x10"}, "RunnersCrashing"),
    ({f"enginesmith_live_version{{{V2}, {OTHER_HOST}}}": "2x40"}, "HostsDisagree"),
    ({"enginesmith_database_up{}": "0x40"}, "DatabaseDown"),
    ({'enginesmith_builds{state="running"}': "0x40"}, "BuildsStuck"),
]


@pytest.fixture(autouse=True)
def _installed():
    if not (shutil.which("prometheus") and shutil.which("promtool")):
        missing("needs Prometheus (apt-get install prometheus)")


def promtool(*arguments, text=None):
    done = subprocess.run(["promtool", *arguments], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def on_host(series):
    return (
        series
        if "instance=" in series
        else series.replace("{", '{instance="a", job="enginesmith", ')
    )


def test_each_alert_fires_for_its_fault_and_no_other(tmp_path):
    assert {alert for _, alert in SITUATIONS} == {*RULES, None}
    firing = 'count by (alertname) (ALERTS{alertstate="firing"})'
    tests = []
    for changes, alert in SITUATIONS:
        expected = [{"labels": f'{{alertname="Enginesmith{alert}"}}', "value": 1}] if alert else []
        series = [{"series": on_host(k), "values": v} for k, v in (HEALTHY | changes).items()]
        check = {"expr": firing, "eval_time": "38m", "exp_samples": expected}
        tests.append({"interval": "1m", "input_series": series, "promql_expr_test": [check]})
    file = tmp_path / "tests.yml"
    file.write_text(json.dumps({"rule_files": [str(FILES / "alerts.yml")], "tests": tests}))
    promtool("check", "config", FILES / "prometheus.yml")
    promtool("test", "rules", file)


def test_the_alerts_name_real_codes_and_are_documented():
    codes = re.search(r'code=~"(.*?)"', RULES["RequestsFailing"]["expr"])[1].split("|")
    assert set(codes) <= error_codes(ROOT / "app" / "enginesmith")
    page = (ROOT / "docs" / "monitoring.md").read_text()
    assert [name for name in RULES if f"`{name}`" not in page] == []


def test_every_query_of_the_dashboard_has_data(service, tmp_path):
    name = service.deploy(scale(2))["model"]
    assert scrape(service.http)("live_version", model=name, version="1") == 1
    service.deploy(scale(3), name=name)
    live = scrape(service.http)
    assert (live("live_version", model=name), live("live_version", version="2", model=name)) == (
        2,
        2,
    )
    canary = {"canary": {"version": 1, "share": 0.5}}
    service.http.patch(f"/models/{name}", json=canary).raise_for_status()

    config = (FILES / "prometheus.yml").read_text().replace(":8000", f":{service.port}")
    (tmp_path / "prometheus.yml").write_text(config.replace("15s", "500ms"))
    shutil.copy(FILES / "alerts.yml", tmp_path)
    address = f"127.0.0.1:{free_ports(1)[0]}"
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    values = {"job": "enginesmith", "instance": ".*", "model": name}
    values |= {"__rate_interval": "1m", "__range": "1h"}

    def ask(route, **parameters):
        filled = {k: re.sub(r"\$(\w+)", lambda m: values[m[1]], v) for k, v in parameters.items()}
        reply = httpx.get(f"http://{address}/api/v1/{route}", params=filled, trust_env=False)
        assert reply.status_code in (200, 503), reply.text
        return reply.raise_for_status().json()["data"]

    def has_data(query):
        for _ in range(5):
            service.infer(name, ONES)
        service.infer(name, {"x": [[1]]})
        with suppress(httpx.HTTPError):
            return any(one["value"][1] != "NaN" for one in ask("query", query=query)["result"])

    queries = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
    with server(tmp_path, "prometheus", *flags, f"--web.listen-address={address}"):
        for query in queries:
            # This service has no GPU, so of that query only the syntax and names are checked.
            eventually(lambda query=query: has_data(query) or "_gpu_" in query)
        for variable in DASHBOARD["templating"]["list"][1:]:
            series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
            assert ask(f"label/{label}/values", **{"match[]": series})
        (group,) = ask("rules")["groups"]
        assert [rule["health"] for rule in group["rules"]] == ["ok"] * len(RULES)

    text = service.http.get("/metrics").text
    promtool("check", "metrics", text=text)
    used = " ".join([*queries, *(rule["expr"] for rule in RULES.values())])
    named = set(re.findall(r"enginesmith_\w+", used))
    assert named <= set(re.findall(r"enginesmith_\w+", text))
    service.http.delete(f"/models/{name}")
