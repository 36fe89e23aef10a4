"""A real kube-apiserver judges the manifests, with strict fields and the restricted Pod Security Standard."""

import contextlib
import copy
import ssl
import subprocess

import httpx
import pytest
import trustme
import yaml
from support.cluster.chart import CHART, DEPLOY, VOLUME, container_of, only, render
from support.cluster.definitions import definition
from support.cluster.tools import running, tool
from support.triton import wait_until

ON = {"enabled": True}
EVERYTHING = {
    "image": {"repository": "registry.example.com/despina", "tag": "1.10", "pullSecrets": [{"name": "pull"}]},
    "repository": VOLUME | {"subPath": "a: b"},
    "args": ["--id=a: #b", "--log-format=JSON"],
    "env": [{"name": "A", "value": "1"}],
    "envFrom": [{"secretRef": {"name": "storage"}}],
    "resources": {"limits": {"memory": "8Gi"}},
    "gpus": {"count": 2, "runtimeClassName": "nvidia"},
    "apiKeys": {"secretName": "123", "metricsEntry": "456"},
    "tls": {"secretName": "certificate", "mutual": True},
    "grpc": {"maxConnectionAgeSeconds": 2000000},
    "disruptionBudget": {"maxUnavailable": "25%"},
    "service": {"type": "LoadBalancer", "annotations": {"a": "true"}},
    "autoscaling": ON,
    "serviceMonitor": ON | {"labels": {"release": "monitoring"}},
    "alerts": ON,
    "dashboard": ON,
    "podLabels": {"team": "007"},
    "nodeSelector": {"pool": "gpu"},
    "tolerations": [{"key": "spot", "operator": "Exists"}],
}
KSERVE = [yaml.safe_load(file.read_text()) for file in sorted(DEPLOY.glob("kserve/*.yaml"))]


def create(api, manifest, dry=True):
    group, kind = manifest["apiVersion"], manifest["kind"]
    scope = "" if kind in ("Namespace", "CustomResourceDefinition") else "/namespaces/serving"
    options = {"fieldValidation": "Strict", **({"dryRun": "All"} if dry else {})}
    path = f"/{'apis' if '/' in group else 'api'}/{group}{scope}/{kind.lower()}s"
    return api.post(path, params=options, json=manifest)


def accepted(api, manifest, dry=True):
    response = create(api, manifest, dry)
    assert (response.status_code, response.headers.get("warning")) == (201, None), response.text


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    folder = tmp_path_factory.mktemp("apiserver")
    authority = trustme.CA()
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(certificate)
    issued.private_key_pem.write_to_path(key)
    (folder / "tokens").write_text("test,test,test,system:masters\n")
    options = {
        "etcd-servers": "http://127.0.0.1:2379",
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",
        "service-cluster-ip-range": "10.96.0.0/24",
        "tls-cert-file": certificate,
        "tls-private-key-file": key,
        "token-auth-file": folder / "tokens",
        "service-account-issuer": "https://127.0.0.1:6443",
        "service-account-key-file": key,
        "service-account-signing-key-file": key,
    }
    authority.configure_trust(trust := ssl.create_default_context())
    headers = {"authorization": "Bearer test"}
    with (
        running(folder / "etcd.log", tool("etcd"), f"--data-dir={folder}/etcd", "--unsafe-no-fsync"),
        running(folder / "api.log", tool("kube-apiserver"), *(f"--{k}={v}" for k, v in options.items())) as process,
        httpx.Client(
            base_url="https://127.0.0.1:6443", verify=trust, headers=headers, timeout=60, trust_env=False
        ) as api,
    ):

        def ready():
            assert process.poll() is None
            with contextlib.suppress(httpx.TransportError):
                return api.get("/readyz").is_success

        wait_until(ready, 240)
        labels = {"pod-security.kubernetes.io/warn": "restricted"}
        accepted(
            api, {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "serving", "labels": labels}}, False
        )
        everything = render(**EVERYTHING)
        for example in (*KSERVE, only(everything, "ServiceMonitor"), only(everything, "PrometheusRule")):
            accepted(api, definition(example), False)
            wait_until(lambda example=example: create(api, example).status_code != 404)
        yield api


@pytest.mark.parametrize(
    ("release", "values", "count"),
    [
        ("despina", {}, 5),
        ("a" * 53, EVERYTHING, 9),
        ("shop", {"repository": {"url": "s3://bucket/models"}, "disruptionBudget": {"enabled": False}}, 4),
        ("shop", {"gpus": {"count": 1, "resource": "nvidia.com/mig-1g.10gb"}, "resources": None}, 5),
    ],
    ids=["defaults", "everything", "object storage", "MIG"],
)
def test_the_chart_is_accepted(api, release, values, count):
    objects = render(release, **values)
    assert len(objects) == count
    for manifest in objects:
        accepted(api, manifest)


def test_the_kserve_resources_are_accepted(api):
    service, runtime = KSERVE
    for manifest in KSERVE:
        accepted(api, manifest)
    model = service["spec"]["predictor"]["model"]
    assert model["runtime"] == runtime["metadata"]["name"]
    assert model["modelFormat"]["name"] in [each["name"] for each in runtime["spec"]["supportedModelFormats"]]


def test_the_api_server_does_notice_mistakes(api):
    objects, (service, runtime) = render(), copy.deepcopy(KSERVE)
    for part, manifest in (
        (container_of(objects), only(objects, "Deployment")),
        (service["spec"]["predictor"]["model"], service),
        (runtime["spec"]["containers"][0]["securityContext"], runtime),
    ):
        part["misspelt"] = 1
        assert 'unknown field \\"spec.' in create(api, manifest).text
    as_root = only(render(podSecurityContext={"runAsNonRoot": False}), "Deployment")
    assert "PodSecurity" in create(api, as_root).headers["warning"]


def test_the_objects_find_each_other():
    objects = render(**EVERYTHING)
    deployment, container = only(objects, "Deployment"), container_of(objects)
    pod = deployment["spec"]["template"]
    services = [each for each in objects if each["kind"] == "Service"]
    for selector in [only(objects, "PodDisruptionBudget")["spec"]["selector"]["matchLabels"]] + [
        service["spec"]["selector"] for service in services
    ]:
        assert selector.items() <= pod["metadata"]["labels"].items()
    targets = [port["targetPort"] for service in services for port in service["spec"]["ports"]]
    assert sorted(targets) == sorted(port["name"] for port in container["ports"])
    monitor = only(objects, "ServiceMonitor")["spec"]
    (scraped,) = (s for s in services if monitor["selector"]["matchLabels"].items() <= s["metadata"]["labels"].items())
    assert [port["name"] for port in scraped["spec"]["ports"]] == [monitor["endpoints"][0]["port"]]
    assert only(objects, "HorizontalPodAutoscaler")["spec"]["scaleTargetRef"]["name"] == deployment["metadata"]["name"]
    assert "replicas" not in deployment["spec"]
    assert container["resources"]["limits"] == {"memory": "8Gi", "nvidia.com/gpu": 2}
    assert container["args"][-2:] == EVERYTHING["args"] and "--grpc-max-connection-age=2000000000" in container["args"]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"image": {}}, "set image.repository"),
        ({"repository": {}}, "exactly one of repository.url and repository.volume"),
        ({"repository": VOLUME | {"url": "s3://bucket"}}, "exactly one of"),
        ({"repository": {"url": "bucket/models"}}, "does not match pattern"),
        ({"replica": 3}, "replica.* not allowed"),
        ({"gpus": {"count": -1}}, "count"),
        ({"tls": {"mutual": True}}, "tls.mutual needs tls.secretName"),
        ({"alerts": ON}, "needs serviceMonitor.enabled"),
    ],
)
def test_bad_values_are_refused(values, message):
    with pytest.raises(ValueError, match=f"(?i){message}"):
        render(**values)


def test_with_keys_the_service_monitor_has_one_unless_the_metrics_are_open():
    def endpoint(objects):
        return only(objects, "ServiceMonitor")["spec"]["endpoints"][0]

    flag = "--allow-anonymous-metrics=true"
    closed = render(serviceMonitor=ON, apiKeys={"secretName": "123", "metricsEntry": "456"})
    assert endpoint(closed)["authorization"] == {"type": "Bearer", "credentials": {"name": "123", "key": "456"}}
    assert flag not in container_of(closed)["args"]
    opened = render(serviceMonitor=ON, apiKeys={"secretName": "123", "anonymousMetrics": True})
    assert "authorization" not in endpoint(opened)
    assert flag in container_of(opened)["args"]
    with pytest.raises(ValueError, match="Prometheus needs a key"):
        render(serviceMonitor=ON, apiKeys={"secretName": "123"})


def test_helm_finds_no_lint():
    values = ("--set=image.repository=despina", "--set=repository.url=/models")
    result = subprocess.run([tool("helm"), "lint", "--strict", CHART, *values], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
