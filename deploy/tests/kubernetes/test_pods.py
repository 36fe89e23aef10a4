"""The manifests' own command lines, probes and shutdown settings, with real servers."""

import collections
import contextlib
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
import tritonclient.grpc
import trustme
import yaml
from support.cluster.chart import DEPLOY, Pod, container_of, render
from support.cluster.tools import running, tool
from support.triton import wait_until
from support.watched import infer, infer_grpc, scrape, value, write_echo

# Like a Service, it sends each request to a ready pod and never tries again. A file says that a pod is ready.
NGINX = """
user root root;
daemon off;
master_process off;
pid {folder}/nginx.pid;
events {{}}
http {{
  access_log off;
  client_body_temp_path {folder}; proxy_temp_path {folder};
  fastcgi_temp_path {folder}; uwsgi_temp_path {folder}; scgi_temp_path {folder};
  keepalive_requests 100000000;
  split_clients $request_id $first {{ 50% 127.0.1.1; * 127.0.1.2; }}
  map $first $second {{ 127.0.1.1 127.0.1.2; 127.0.1.2 127.0.1.1; }}
  server {{
    listen 127.0.2.1:8000;
    set $pod $first;
    if (!-f {folder}/$first) {{ set $pod $second; }}
    location / {{ proxy_pass http://$pod:8000; proxy_http_version 1.1; proxy_next_upstream off; }}
  }}
  server {{
    listen 127.0.2.1:8001;
    http2 on;
    set $pod $first;
    if (!-f {folder}/$first) {{ set $pod $second; }}
    location / {{ grpc_pass grpc://$pod:8001; grpc_next_upstream off; }}
  }}
}}
"""


def passes(pod, probe):
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(pod.probe_url(probe), timeout=30, trust_env=False).is_success
    return False


def test_the_charts_container_serves_with_keys_and_mutual_tls(tmp_path):
    container = container_of(
        render(apiKeys={"secretName": "keys"}, tls={"secretName": "tls", "mutual": True}, shutdown={"delaySeconds": 0})
    )
    folders = {mount["name"]: tmp_path / mount["name"] for mount in container["volumeMounts"]}
    for folder in folders.values():
        folder.mkdir()
    write_echo(folders["models"])
    key = "0123456789abcdef0123456789abcdef"
    (folders["api-keys"] / "keys").write_text(f"inference {key}\n")
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.1.1")
    authority.cert_pem.write_to_path(folders["tls"] / "ca.crt")
    issued.cert_chain_pems[0].write_to_path(folders["tls"] / "tls.crt")
    issued.private_key_pem.write_to_path(folders["tls"] / "tls.key")
    mounts = {m["mountPath"]: folders[m["name"]] for m in container["volumeMounts"] if m.get("readOnly")}
    authority.configure_trust(trust := ssl.create_default_context())
    url, bearer = "https://127.0.1.1:8000/v2/models/echo", {"authorization": f"Bearer {key}"}

    with Pod(container, "127.0.1.1", mounts) as pod:
        assert all(passes(pod, probe) for probe in ("startupProbe", "livenessProbe", "readinessProbe"))
        scrapes = [httpx.get(f"http://{pod.metrics}/metrics", headers=sent, trust_env=False) for sent in ({}, bearer)]
        assert [each.status_code for each in scrapes] == [401, 200]
        with pytest.raises(httpx.TransportError):
            httpx.get(url, verify=trust, headers=bearer, trust_env=False)
        issued.configure_cert(trust)
        with httpx.Client(verify=trust, trust_env=False) as client:
            assert (client.get(url).status_code, client.get(url, headers=bearer).status_code) == (401, 200)
        files = (str(folders["tls"] / name) for name in ("ca.crt", "tls.key", "tls.crt"))
        with tritonclient.grpc.InferenceServerClient("127.0.1.1:8001", False, True, *files) as client:
            x = tritonclient.grpc.InferInput("x", [1, 2], "FP32").set_data_from_numpy(np.float32([[3, 4]]))
            assert client.infer("echo", [x], headers=bearer).as_numpy("y").tolist() == [[3, 4]]


def test_kserves_container_serves(tmp_path):
    service, runtime = (yaml.safe_load(file.read_text()) for file in sorted(DEPLOY.glob("kserve/*.yaml")))
    container = runtime["spec"]["containers"][0] | service["spec"]["predictor"]["model"]
    with Pod(container, "127.0.1.1", {"/mnt/models": write_echo(tmp_path)}) as pod:
        assert passes(pod, "readinessProbe")
        assert (pod.http, pod.grpc) == ("127.0.1.1:8080", "127.0.1.1:9000")
        assert pod.metrics.endswith(":" + runtime["spec"]["annotations"]["prometheus.kserve.io/port"])
        assert infer_grpc(pod, "echo").tolist() == [infer(pod, "echo").json()["outputs"][0]["data"]] == [[1, 2.5]]


def listens(address):
    host, port = address.split(":")
    with socket.socket() as connection:
        return connection.connect_ex((host, int(port))) == 0


def test_replicas_restart_in_turn_under_load_and_no_request_fails(tmp_path):
    container = container_of(render(grpc={"maxConnectionAgeSeconds": 1}))
    mounts = {"/models": write_echo(tmp_path / "models", config="dynamic_batching {}")}
    (tmp_path / "nginx.conf").write_text(NGINX.format(folder=tmp_path))
    balancer = SimpleNamespace(http="127.0.2.1:8000", grpc="127.0.2.1:8001")
    answered, over = collections.Counter(), threading.Event()

    def kubelet(pod):
        """Takes a pod out only as late as the chart's readiness probe would."""
        probe, failures = container["readinessProbe"], 0
        while not over.is_set():
            failures = 0 if passes(pod, "readinessProbe") else failures + 1
            if not failures:
                (tmp_path / pod.address).touch()
            elif failures >= probe["failureThreshold"]:
                (tmp_path / pod.address).unlink(missing_ok=True)
            over.wait(probe["periodSeconds"])

    def load(name, call):
        while not over.is_set():
            call()
            answered[name] += 1

    def serves(pod):
        wait_until(lambda: value(scrape(pod), "nv_inference_request_success") >= 20 or any(job.done() for job in jobs))
        assert not [job.exception() for job in jobs if job.done()]

    with contextlib.ExitStack() as stack:
        pods = [stack.enter_context(Pod(container, f"127.0.1.{number}", mounts)) for number in (1, 2)]
        stack.enter_context(running(tmp_path / "log", tool("nginx"), "-e", "stderr", "-c", tmp_path / "nginx.conf"))
        pool = stack.enter_context(ThreadPoolExecutor(8))
        stack.callback(over.set)
        jobs = [pool.submit(kubelet, pod) for pod in pods]
        wait_until(lambda: all((tmp_path / pod.address).exists() for pod in pods))
        wait_until(lambda: listens(balancer.http) and listens(balancer.grpc))
        for _ in range(3):
            jobs.append(pool.submit(load, "http", lambda: infer(balancer, "echo", sleep_ms=5)))
            jobs.append(pool.submit(load, "grpc", lambda: infer_grpc(balancer, "echo", parameters={"sleep_ms": 5})))
        replacements = []
        for pod in pods:
            serves(pod)
            assert pod.stop() == 0
            replacements.append(stack.enter_context(Pod(container, pod.address, mounts)))
            serves(replacements[-1])
        over.set()
        for job in jobs:
            job.result()
        for pod in replacements:
            pod.process.terminate()
    assert min(answered["http"], answered["grpc"]) > 100


def test_a_new_replica_gets_traffic_from_a_client_that_stays_connected(tmp_path):
    container = container_of(render(grpc={"maxConnectionAgeSeconds": 1}, shutdown={"delaySeconds": 0}))
    mounts = {"/models": write_echo(tmp_path / "models")}
    x = tritonclient.grpc.InferInput("x", [1, 2], "FP32").set_data_from_numpy(np.float32([[3, 4]]))
    # The client takes the first address that answers, and keeps it until it is asked to reconnect.
    client = tritonclient.grpc.InferenceServerClient("ipv4:127.0.1.2:8001,127.0.1.1:8001")
    with Pod(container, "127.0.1.1", mounts), client:
        client.infer("echo", [x])
        with Pod(container, "127.0.1.2", mounts) as new:
            wait_until(lambda: client.infer("echo", [x]) and value(scrape(new), "nv_inference_request_success"))
