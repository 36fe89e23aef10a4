"""The routes of the SageMaker and Vertex AI ports, which no OpenAPI document describes, with changed good requests.

FUZZ_EXAMPLES sets how many a route gets, as it does for the other routes.
"""

import collections
import json
import os
import random
from urllib.parse import quote

from stress.fuzz.mutations import change_value
from support import cloud_platforms as cloud
from support.cloud_platforms import HEALTH, PREDICT, REDIRECT, TARGET
from support.control import write_adder

from despina.testing import ServerProcess

LONG = int(os.environ.get("FUZZ_EXAMPLES", 0))
PIECES = ["/", "..", "%2F", "%00", "%ff", "%", "é", "0", "-1", "9" * 30, "a" * 300, ";", "?", ",", "*", "::", "invoke"]
REDIRECTS = ["metrics", "v2", "v2/models/adder/versions/1/infer", "v2/models/adder/stats", "v2/repository/index"]


def routes(root):
    """Each is a port's title, a method, a path, a JSON body, and headers."""
    load, x = {"model_name": "a", "url": f"{root}/a/model"}, cloud.request(1)
    length = str(len(json.dumps(x)))
    return [
        ("Sagemaker", "GET", "/ping", None, {}),
        ("Sagemaker", "POST", "/invocations", x, {"Content-Type": cloud.SAGEMAKER_BINARY + length}),
        ("Sagemaker", "POST", "/models", load, {TARGET: "a.tar.gz"}),
        ("Sagemaker", "GET", "/models", None, {}),
        ("Sagemaker", "GET", "/models/a", None, {}),
        ("Sagemaker", "POST", "/models/a/invoke", x, {"Content-Type": cloud.SAGEMAKER_BINARY + length, TARGET: "b"}),
        ("Sagemaker", "DELETE", "/models/a", None, {TARGET: "a.tar.gz"}),
        ("Vertex AI", "GET", HEALTH, None, {}),
        ("Vertex AI", "POST", PREDICT, x, {"Content-Type": cloud.VERTEX_BINARY + length}),
        *(("Vertex AI", "POST", PREDICT, x if "infer" in path else {}, {REDIRECT: path}) for path in REDIRECTS),
    ]


def change_text(text, chance):
    start = chance.choice([len(text), chance.randint(0, len(text))])
    return text[:start] + chance.choice(PIECES) + text[start + chance.choice([0, 1, 4]) :]


def changed(method, path, body, headers, chance):
    """With one change, or none."""
    luck = chance.random()
    if luck < 0.05:
        method = chance.choice(["GET", "HEAD", "POST", "PUT", "DELETE", "OPTIONS"])
    elif luck < 0.2:
        path = "/" + change_text(path, chance).lstrip("/")
    elif luck < 0.45:
        headers = {name: change_text(value, chance) for name, value in headers.items()}
    elif luck < 0.55 and body and "url" in body:
        body = body | {(key := chance.choice(list(body))): change_text(body[key], chance)}
    elif luck < 0.75:
        body, headers = change_value(body, chance), {**headers, "Content-Type": "application/json"}
    content = b"" if body is None else json.dumps(body, default=repr).encode()
    return method, path, content, {name: value.encode() for name, value in headers.items()}


def test_no_request_gets_a_500_or_no_answer(tmp_path):
    write_adder(tmp_path / "model", "adder", 1)
    write_adder((root := tmp_path / "models") / "a/model", "archived", 1)
    flags = ["--allow-sagemaker", "--sagemaker-port=0", f"--sagemaker-models-root={root}", "--model-namespacing"]
    flags += ["--allow-vertex-ai", "--vertex-ai-port=0", "--model-control-mode=explicit", "--load-model=adder"]
    chance, faults, served = random.Random(None if LONG else 0), [], collections.Counter()
    with ServerProcess(tmp_path / "model", *flags, env=cloud.ROUTES) as server:
        with cloud.client(server, "Sagemaker") as sagemaker, cloud.client(server, "Vertex AI") as vertex:
            for _ in range(10 * LONG or 50):
                for number, (title, *good) in enumerate(routes(root)):
                    method, path, content, headers = sent = changed(*good, chance)
                    port = sagemaker if title == "Sagemaker" else vertex
                    reply = port.request(method, path, content=content, headers=headers)
                    served[number] += reply.status_code == 200
                    explained = method == "HEAD" or reply.content.startswith(b'{"error":')
                    if reply.status_code >= 500 or (reply.status_code >= 400 and not explained):
                        faults.append(f"{sent!r:.500}: {reply.status_code} {reply.content}")
                # A load under a changed name would keep the archive from the next.
                for model in sagemaker.get("/models").json()["models"]:
                    assert sagemaker.delete(f"/models/{quote(model['modelName'], safe='')}").status_code == 200
        assert not faults, "\n".join(faults[:20])
        assert server.stop() == 0
    assert "Traceback" not in server.log
    assert all(served.values()), served
