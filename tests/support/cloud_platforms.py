"""Servers as SageMaker and Vertex AI start them, but on loopback, and the requests that those platforms send."""

import json
import re

import httpx
import numpy as np
import psutil

from despina.testing import ServerProcess

SAGEMAKER_BINARY = "application/vnd.sagemaker-triton.binary+json;json-header-size="
VERTEX_BINARY = "application/vnd.vertex-ai-triton.binary+json;json-header-size="
TARGET = "X-Amzn-SageMaker-Target-Model"
REDIRECT = "X-Vertex-Ai-Triton-Redirect"
# As Vertex AI names them by default.
HEALTH = "/v1/endpoints/123/deployedModels/456"
PREDICT = f"{HEALTH}:predict"
ROUTES = {"AIP_HEALTH_ROUTE": HEALTH, "AIP_PREDICT_ROUTE": PREDICT}


class PlatformServer(ServerProcess):
    """`despina` with exactly these arguments."""

    def __init__(self, *arguments, env):
        super().__init__("", env={"DESPINA_HOST": "127.0.0.1", **env})
        self._arguments[self._arguments.index("serve") :] = map(str, arguments)


def address(server, title):
    """`title` is `Sagemaker` or `Vertex AI`."""
    return re.search(rf"Started {title} HTTPService at ([\d.]+:\d+)", server.log)[1]


def client(server, title, **options):
    return httpx.Client(
        base_url=f"http://{address(server, title)}", trust_env=False, verify=False, timeout=120, **options
    )


def listening(server):
    sockets = psutil.Process(server.process.pid).net_connections()
    return sorted(f"{each.laddr.ip}:{each.laddr.port}" for each in sockets if each.status == "LISTEN")


def request(x):
    return {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [x]}]}


def answer(reply):
    assert reply.status_code == 200, reply.text
    return reply.json()["outputs"][0]["data"][0]


def binary_request(content_type, x):
    """The arguments of `post` for a tensor that goes, and comes back, in binary."""
    x = np.float32(x)
    tensor = {"name": "x", "datatype": "FP32", "shape": x.shape, "parameters": {"binary_data_size": x.nbytes}}
    text = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
    return {"content": text + x.tobytes(), "headers": {"Content-Type": f"{content_type}{len(text)}"}}
