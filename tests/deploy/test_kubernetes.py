"""The Kustomize files, judged by a real API server. There are no nodes, so no pod runs."""

import json
import subprocess
from dataclasses import fields

import pytest

from enginesmith.system.settings import PREFIX, Settings, load_settings
from tests.support.programs import ROOT, free_ports, program, server
from tests.support.service import eventually

MANIFESTS = ROOT / "docker" / "kubernetes"
STRICTLY = ("--validate=strict", "--warnings-as-errors")


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kubernetes")
    client_port, peer_port, port = free_ports(3)
    etcd, peer = f"http://127.0.0.1:{client_port}", f"http://127.0.0.1:{peer_port}"
    (folder / "tokens.csv").write_text("dummy-token,tests,1,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", folder / "accounts.key", "2048"], check=True)
    etcd_flags = [
        *(f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}"),
        *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"),
        f"--initial-cluster=default={peer}",
    ]
    api_flags = [
        *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", f"--secure-port={port}"),
        *(f"--etcd-servers={etcd}", "--cert-dir=.", "--token-auth-file=tokens.csv"),
        "--service-account-issuer=https://127.0.0.1",
        "--service-account-key-file=accounts.key",
        "--service-account-signing-key-file=accounts.key",
        "--service-cluster-ip-range=10.0.0.0/24",
        # Both need the rest of a cluster.
        *("--endpoint-reconciler-type=none", "--disable-admission-plugins=ServiceAccount"),
    ]
    client = [program("kubectl"), f"--server=https://127.0.0.1:{port}", "--token=dummy-token"]
    client += [f"--certificate-authority={folder / 'apiserver.crt'}", "--namespace=enginesmith"]

    def run(*arguments, document=None):
        return subprocess.run(
            [*client, *arguments],
            input=json.dumps(document),
            env={"HOME": str(folder)},
            capture_output=True,
            text=True,
        )

    with server(folder, "etcd", *etcd_flags), server(folder, "kube-apiserver", *api_flags) as api:
        eventually(lambda: api.poll() is not None or run("get", "--raw=/readyz").stdout == "ok")
        succeed(run("apply", "--server-side", "-f", MANIFESTS / "gpu" / "namespace.yaml"))
        yield run


def succeed(result):
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("overlay", sorted(folder.name for folder in MANIFESTS.iterdir()))
def test_an_overlay_is_accepted_and_its_parts_fit_together(kubectl, overlay):
    apply = ("apply", "--server-side", "--dry-run=server", *STRICTLY, "--output=json")
    items = json.loads(succeed(kubectl(*apply, "-k", MANIFESTS / overlay)))["items"]
    specs = {(item["kind"], item["metadata"]["name"]): item["spec"] for item in items}
    pods = {name: spec["template"] for (_, name), spec in specs.items() if "template" in spec}
    assert set(pods) == {"enginesmith-serving", "enginesmith-builder", "enginesmith-migration"}

    for name, pod in pods.items():
        # The namespace's restricted policy is enforced on pods, not on their templates.
        document = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}}
        succeed(kubectl(*apply, "-f", "-", document=document | {"spec": pod["spec"]}))
        (container,) = pod["spec"]["containers"]
        has_gpu = overlay != "cpu" and name != "enginesmith-migration"
        assert ("nvidia.com/gpu" in container["resources"]["limits"]) == has_gpu
        assert container["image"] == f"enginesmith:{'cpu' if overlay == 'cpu' else 'gpu'}"
        assert set(variables(container)) <= {PREFIX + f.name.upper() for f in fields(Settings)}
        required = [e["valueFrom"]["secretKeyRef"] for e in container["env"] if "valueFrom" in e]
        assert required == [
            {"name": "enginesmith-storage", "key": PREFIX + key}
            for key in ("DATABASE_URL", "BLOB_URL")
        ]
        assert pod["spec"]["enableServiceLinks"] is False

    def selected(labels):
        return [
            name
            for name, pod in pods.items()
            if labels.items() <= pod["metadata"]["labels"].items()
        ]

    budget = specs["PodDisruptionBudget", "enginesmith-serving"]
    assert selected(budget["selector"]["matchLabels"]) == ["enginesmith-serving"]
    assert selected(specs["Service", "enginesmith"]["selector"]) == ["enginesmith-serving"]
    for (kind, name), spec in specs.items():
        if kind == "HorizontalPodAutoscaler":
            assert spec["scaleTargetRef"]["name"] == name
            assert ("Deployment", name) in specs

    serving = pods["enginesmith-serving"]["spec"]
    (container,) = serving["containers"]
    pause = container["lifecycle"]["preStop"]["sleep"]["seconds"]
    drain = load_settings(variables(container)).drain_seconds
    assert serving["terminationGracePeriodSeconds"] > pause + drain


def test_the_server_refuses_a_misspelt_field_and_an_unconfined_pod(kubectl):
    def refusal(container):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "wrong"}}
        pod["spec"] = {"containers": [{"name": "a", "image": "a", **container}]}
        return kubectl("create", "--dry-run=server", *STRICTLY, "-f", "-", document=pod).stderr

    assert "unknown field" in refusal({"readynessProbe": {}})
    assert "violates PodSecurity" in refusal({})


def variables(container):
    return {entry["name"]: entry["value"] for entry in container["env"] if "value" in entry}
