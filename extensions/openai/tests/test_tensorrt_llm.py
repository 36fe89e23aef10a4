"""A repository like TensorRT-LLM's own, on a stand-in for the library: Triton's protocol, and OpenAI's routes."""

import contextlib
import json
import os
import queue
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import openai
import psutil
import pytest
import support.tensorrt_llm_stand_in
import tritonclient.grpc as triton
from support.triton import _free_ports, wait_until
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from despina.testing import ServerProcess

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

STAND_IN = Path(support.tensorrt_llm_stand_in.__path__[0])
LIBRARY = {"PYTHONPATH": str(STAND_IN / "site")}
SAID = "Grüße, 世界!"
SAY = f"SAY<{SAID}>SAID"
both_models = pytest.mark.parametrize("model", ["tensorrt_llm", "unary"])


def copy_model(repository, name, *edits):
    folder = shutil.copytree(STAND_IN / "model", repository / name)
    for file, old, new in edits:
        (folder / file).write_text((folder / file).read_text().replace(old, new))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    copy_model(repository, "tensorrt_llm")
    copy_model(repository, "unary", ("1/model.yaml", "decoupled: true", "decoupled: false"))
    shares = 'count: 2 } parameters { key: "gpu_device_ids" value { string_value: "0,1;2,3" } }'
    copy_model(repository, "split", ("config.pbtxt", "count: 1 }", shares))
    with ServerProcess(repository, "--backend-config=python,shm-region-prefix-name=prefix0_", env=LIBRARY) as server:
        yield server
        assert server.stop() == 0
        assert "Traceback" not in server.log and server.log.count("The stand-in has shut down") == 4


@pytest.fixture(scope="module")
def api(server):
    with openai.OpenAI(base_url=f"http://{server.http}/v1", api_key="none", max_retries=0, timeout=120) as client:
        yield client


def generate(server, model, route="generate", **body):
    return httpx.post(f"http://{server.http}/v2/models/{model}/{route}", json=body, timeout=120)


def inputs(text, **switches):
    arrays = {"text_input": np.array([text.encode()], object)} | {key: np.array([on]) for key, on in switches.items()}
    return [
        triton.InferInput(name, [1], np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in arrays.items()
    ]


@contextlib.contextmanager
def grpc_stream(server):
    """The client, and a function that waits for the next result or error."""
    results = queue.Queue()
    with triton.InferenceServerClient(server.grpc) as client:
        client.start_stream(lambda result, error: results.put(error or result))
        try:
            yield client, lambda: results.get(timeout=120)
        finally:
            client.stop_stream(cancel_requests=True)


def marks(folder, state):
    return len(list(folder.glob(f"*.{state}")))


@both_models
def test_an_answer_starts_with_its_prompt_unless_that_is_excluded(server, model):
    assert generate(server, model, text_input=SAY).json()["text_output"] == SAY + SAID
    options = {"sampling_param_exclude_input_from_output": True, "return_finish_reason": True}
    cut = generate(server, model, text_input=[SAY, "unused"], sampling_param_max_tokens=2, **options).json()
    assert (cut["text_output"], cut["finish_reason"]) == ("Grü", "length")
    stopped = generate(
        server, model, text_input=SAY, sampling_param_stop=["x", ","], return_stop_reason=True, **options
    )
    assert [stopped.json()[name] for name in ("text_output", "finish_reason", "stop_reason")] == ["Grüße", "stop", ","]


def test_the_yaml_decides_whether_a_model_streams(server):
    options = {"text_input": "SAY<abcde>SAID", "streaming": True, "sampling_param_exclude_input_from_output": True}
    lines = generate(server, "tensorrt_llm", "generate_stream", **options).text.split("\n\n")[:-1]
    assert [json.loads(line[6:])["text_output"] for line in lines] == ["ab", "abcd", "abcde", "abcde"]
    assert "only supported in decoupled mode" in generate(server, "unary", "generate_stream", **options).text


def test_the_last_text_of_a_grpc_stream_has_the_final_flag(server):
    with grpc_stream(server) as (client, take):
        client.async_stream_infer("tensorrt_llm", inputs("SAY<ab>SAID", streaming=True))
        results = [take(), take()]
    assert [it.as_numpy("text_output")[0] for it in results] == [b"SAY<ab>SAIDab"] * 2
    assert [it.get_response().parameters["triton_final_response"].bool_param for it in results] == [False, True]


def test_numbers_in_arrays_of_objects_arrive_as_text(server):
    asked = inputs("SAY<abcd>SAID", sampling_param_return_perf_metrics=True, return_cumulative_logprob=True)
    with triton.InferenceServerClient(server.grpc) as client:
        result = client.infer("unary", asked)
    expected = {"cumulative_logprob": b"-1.0", "kv_cache_missed_block": b"3", "last_token_time_ns": b"4000000000"}
    assert {name: result.as_numpy(name)[0] for name in expected} == expected
    assert len(result.get_response().outputs) == 14


@both_models
def test_a_stop_request_ends_the_running_one_with_its_id(server, model, tmp_path):
    with grpc_stream(server) as (client, take):
        for id in ("first", "second"):
            client.async_stream_infer(model, inputs(f"HANG {tmp_path}"), request_id=id)
        wait_until(lambda: marks(tmp_path, "running") == 2)
        assert "request id must be provided" in generate(server, model, text_input="", stop=True).json()["error"]
        for done, id in enumerate(("first", "second"), 1):
            assert "cancelled" in generate(server, model, text_input="", stop=True, id=id).json()["error"]
            assert "cancelled" in take().message()
            wait_until(lambda done=done: marks(tmp_path, "aborted") == done)
            assert marks(tmp_path, "running") == 2 - done


def test_a_stop_request_may_share_the_stream_of_its_target(server, tmp_path):
    with grpc_stream(server) as (client, take):
        client.async_stream_infer("tensorrt_llm", inputs(f"HANG {tmp_path}"), request_id="a")
        wait_until(lambda: marks(tmp_path, "running"))
        client.async_stream_infer("tensorrt_llm", inputs("", stop=True), request_id="a")
        assert all(isinstance(it, InferenceServerException) and "cancelled" in it.message() for it in (take(), take()))
    wait_until(lambda: marks(tmp_path, "aborted"))


@both_models
def test_a_client_that_cancels_aborts_its_generation(server, model, tmp_path):
    with grpc_stream(server) as (client, _):
        client.async_stream_infer(model, inputs(f"HANG {tmp_path}"))
        wait_until(lambda: marks(tmp_path, "running"))
    wait_until(lambda: marks(tmp_path, "aborted"))
    assert generate(server, model, text_input=SAY).status_code == 200


def test_each_instance_has_its_own_process_and_share_of_the_gpus(server):
    seen = {}

    def ask(_):
        answer = generate(server, "split", text_input="a", sampling_param_exclude_input_from_output=True).json()
        report = json.loads(answer["text_output"])
        seen[report["gpus"]] = report["pid"]

    with ThreadPoolExecutor(8) as threads:
        wait_until(lambda: list(threads.map(ask, range(8))) and len(seen) == 2)
    assert seen.keys() == {"0,1", "2,3"} and len(set(seen.values())) == 2


def test_under_mpirun_rank_0_serves_and_the_others_stay_in_their_load(tmp_path):
    """Every rank gets the same command line, with the same ports."""
    copy_model(tmp_path / "models", "tensorrt_llm")
    flags = ["--disable-auto-complete-config", "--exit-timeout-secs=1", "--host=127.0.0.1"]
    flags += [f"--{name}-port={port}" for name, port in zip(("http", "grpc", "metrics"), _free_ports(3), strict=True)]
    command = [sys.executable, "-m", "despina", "serve", tmp_path / "models", *flags]
    log, variables = tmp_path / "log", os.environ | LIBRARY | {"OMPI_COMM_WORLD_RANK": "1"}
    with log.open("w") as output, subprocess.Popen(command, env=variables, stdout=output, stderr=output) as process:
        try:
            wait_until(lambda: "This rank works" in log.read_text() or process.poll() is not None, 120)
            assert process.poll() is None, log.read_text()
            workers = psutil.Process(process.pid).children()
            with ServerProcess(tmp_path / "models", *flags, env=LIBRARY) as first:
                assert f"--http-port={first.http.partition(':')[2]}" in flags
                assert generate(first, "tensorrt_llm", text_input=SAY).json()["text_output"] == SAY + SAID
        finally:
            process.terminate()
    assert len(workers) == 1
    wait_until(lambda: not workers[0].is_running() or workers[0].status() == psutil.STATUS_ZOMBIE)


@both_models
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "text", "reason"),
    [
        ({}, SAID, "stop"),
        ({"max_tokens": 2}, "Grü", "length"),
        ({"max_tokens": 5}, "Grüße, \ufffd", "length"),
        ({"stop": ["e, 世"]}, "Grüß", "stop"),
        ({"echo": True}, SAY + SAID, "stop"),
        ({"prompt": SAY + "TIMEOUT"}, SAID, "length"),
    ],
)
def test_a_completion(api, model, stream, fields, text, reason):
    reply = api.completions.create(model=model, stream=stream, **{"prompt": SAY, **fields})
    choices = [chunk.choices[0] for chunk in (reply if stream else [reply])]
    assert ("".join(choice.text for choice in choices), choices[-1].finish_reason) == (text, reason)
    assert (len(choices) > 1) == (stream and model != "unary")


def test_a_chat_has_the_tokenizers_template_and_openais_defaults(api):
    reply = api.chat.completions.create(model="tensorrt_llm", messages=[{"role": "user", "content": "Hi"}])
    got = json.loads(reply.choices[0].message.content)
    assert (got["prompt"], got["temperature"]) == ("user: Hi</s>", 1)
    assert got["max_tokens"] > 1_000_000 and reply.usage is None
    assert {it.id for it in api.models.list()} == {"tensorrt_llm", "unary", "split"}


def test_sampling_fields_reach_the_library(api):
    fields = {"temperature": 0.5, "top_p": 0.25, "presence_penalty": 1, "frequency_penalty": -1}
    reply = api.completions.create(model="unary", prompt="a", n=2, seed=-5, extra_body={"top_k": -1}, **fields)
    first, second = (json.loads(choice.text) for choice in reply.choices)
    assert first.items() >= {**fields, "max_tokens": 16, "top_k": 0, "seed": 2**64 - 5}.items()
    assert second["seed"] != first["seed"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"logprobs": 1}, "logprobs"),
        ({"prompt": [1, 2]}, "prompt"),
        ({"min_p": 0.5}, "min_p"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"stream": True, "stream_options": {"include_usage": True}}, "stream_options.include_usage"),
    ],
)
def test_what_the_model_has_no_tensor_for_is_refused(api, refusal, fields, param):
    assert refusal(api.completions.create, model="tensorrt_llm", prompt="a", extra_body=fields).param == param


def test_the_librarys_error_reaches_the_client(api):
    with pytest.raises(openai.APIStatusError, match="max_num_tokens"):
        api.completions.create(model="tensorrt_llm", prompt="a" * 2000)


def test_hanging_up_or_a_stop_string_aborts_the_generation(api, tmp_path):
    prompt = f"SAY<abcd>SAID HANG {tmp_path}"
    with api.completions.create(model="tensorrt_llm", prompt=prompt, stream=True) as chunks:
        assert next(chunks).choices[0].text == "ab"
    wait_until(lambda: marks(tmp_path, "aborted"))
    (tmp_path / "stopped").mkdir()
    assert api.completions.create(model="tensorrt_llm", prompt=prompt + "/stopped", stop="c").choices[0].text == "ab"
    wait_until(lambda: marks(tmp_path / "stopped", "aborted"))
