"""Every route of a real server, with requests that schemathesis makes from the server's own OpenAPI document.

FUZZ_EXAMPLES sets how many a route gets, and makes them differ from run to run.
"""

import collections
import json
import os
import random
from multiprocessing.shared_memory import SharedMemory

import msgspec
import pytest
import requests
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from stress.fuzz.aiming import INPUTS, aimed_body, as_form, confined, good_request, write_repository

from despina.frontends.http.routing import _inlined
from despina.testing import ServerProcess
from despina_openai import schema as openai

LONG = int(os.environ.get("FUZZ_EXAMPLES", 0))
AIMS = 10  # Generating is the slow part, so each generated request is also sent in this many aimed forms.
OPENAI = {
    "/v1/chat/completions": openai.ChatRequest,
    "/v1/completions": openai.CompletionRequest,
    "/v1/embeddings": openai.EmbeddingRequest,
    "/v1/rerank": openai.RerankRequest,
    "/v2/rerank": openai.RerankRequest,
    "/v1/audio/transcriptions": openai.TranscriptionRequest,
    "/v1/audio/translations": openai.TranscriptionRequest,
}


class Driver:
    def __init__(self, server, folder, memory):
        self.url, self.folder, self.memory = f"http://{server.http}", folder, memory
        self.session = requests.Session()
        self.session.trust_env = False
        self.faults = []
        self.statuses = collections.defaultdict(collections.Counter)

    def operations(self):
        document = self.session.get(f"{self.url}/openapi.json").json()
        # These routes say only that they take an object, and the console's is left out.
        for path, kind in OPENAI.items():
            [schema], parts = msgspec.json.schema_components([kind], ref_template="{name}")
            schema = json.loads(json.dumps(_inlined(schema, parts)).replace("\\\\Z", "$"))
            document["paths"][path]["post"]["requestBody"]["content"] = {"application/json": {"schema": schema}}
        # Of the models' own paths, those of models that take `x` and stay loaded.
        for path in list(document["paths"]):
            if path.endswith("/predict") and "{" not in path and path.split("/")[3] not in INPUTS:
                del document["paths"][path]
        name = {"name": "file", "in": "path", "required": True, "schema": {"type": "string"}}
        document["paths"]["/ui/{file}"] = {"get": {"parameters": [name], "responses": {"200": {"description": ""}}}}
        return [result.ok() for result in schemathesis.openapi.from_dict(document).get_all_operations()]

    def send(self, case):
        case.body = confined(case.body, self.folder, self.memory)
        if case.path.startswith("/v1/audio/"):
            reply = self.session.post(self.url + case.path, files=as_form(case.body), timeout=120)
        else:
            if isinstance(case.body, (dict, list, float)):
                # requests refuses to write NaN.
                case.body = json.dumps(case.body, default=repr).encode()
            reply = case.call(base_url=self.url, session=self.session, timeout=120, allow_redirects=False)
        self.statuses[case.operation.label][reply.status_code] += 1
        sent = f"{case.method} {reply.request.url} {reply.request.body!r:.500}"
        # Noted, not raised: the server has state, so Hypothesis could not repeat it.
        explained = reply.content.removeprefix(b"data: ").startswith(b'{"error":')
        if reply.status_code == 500 or (reply.status_code >= 400 and not explained):
            self.faults.append(f"{sent}: {reply.status_code} {reply.content}")

    def aim(self, case, chance):
        names, body = good_request(case.path, chance, self.memory)
        names |= {"repository": "any", "file": "main.js"}
        fields = {"path_parameters": {key: names[key] for key in case.path_parameters or ()}}
        if case.operation.body:
            fields |= {"body": aimed_body(body, case.body, chance), "media_type": "application/json"}
        return case.operation.Case(**fields)

    def fuzz(self, operation):
        chance = random.Random(None if LONG else operation.label)
        modes = list(schemathesis.GenerationMode) if operation.body else [schemathesis.GenerationMode.POSITIVE]
        region = {"key": self.memory, "byte_size": 16}
        self.session.post(f"{self.url}/v2/systemsharedmemory/region/kept/register", json=region)

        @settings(
            max_examples=LONG or 6,
            derandomize=not LONG,
            database=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        @given(st.one_of([operation.as_strategy(generation_mode=mode) for mode in modes]))
        def run(case):
            aimed = [self.aim(case, chance) for _ in range(AIMS if operation.body else 1)]
            for each in (case, *aimed):
                self.send(each)

        run()


@pytest.fixture
def memory():
    block = SharedMemory(create=True, size=64)
    yield f"/{block.name}"
    block.close()
    block.unlink()


def test_no_request_gets_a_500_or_no_answer(tmp_path, memory):
    flags = ("--model-control-mode=explicit", "--load-model=*", "--allow-client-shm=true", "--exit-timeout-secs=1")
    repository = write_repository(tmp_path / "models")
    with ServerProcess(repository, *flags, f"--trace-config=triton,file={tmp_path}/trace") as server:
        driver = Driver(server, tmp_path, memory)
        for operation in driver.operations():
            driver.fuzz(operation)
            print(operation.label, dict(driver.statuses[operation.label]))
        print(sum(counts.total() for counts in driver.statuses.values()), "requests")
        assert not driver.faults, "\n".join(driver.faults[:20])
        assert server.stop() == 0
    assert "Traceback" not in server.log
    # Without a GPU no CUDA region can exist, and a load or an unload that names a repository is always refused.
    unreached = [label for label, counts in driver.statuses.items() if not counts[200]]
    assert not [label for label in unreached if "/cuda" not in label and "{repository}/models" not in label]
    assert {f"POST {path}" for path in OPENAI} < driver.statuses.keys()
