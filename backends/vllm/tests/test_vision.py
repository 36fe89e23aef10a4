"""Images and tensor parallelism, on a tiny Idefics3 in two shards. transformers gives the reference."""

import base64
import io
import json
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import psutil
import pytest
import torch
from PIL import Image
from support import llm

from despina.testing import ServerProcess, write_model

OPTIONS = {
    "model": "vision",
    "dtype": "float32",
    "max_model_len": 128,
    "enforce_eager": True,
    "tensor_parallel_size": 2,
}
QUIET = 'backend: "vllm" parameters { key: "REPORT_CUSTOM_METRICS" value { string_value: "false" } }'


@pytest.fixture(scope="module")
def vision(tmp_path_factory):
    repository = tmp_path_factory.mktemp("vision")
    folder = write_model(repository, "vision", QUIET, {"1/model.json": json.dumps(OPTIONS)})
    model, processor = llm.write_vision_model(folder / "1/vision")

    def likeliest(image):
        with torch.no_grad():
            logits = model(**processor(text="<image>What?", images=[image], return_tensors="pt")).logits[0, -1]
        return logits.log_softmax(-1).max().item()

    # Bound to cores, each shard would need a NUMA node of its own.
    variables = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}
    with ServerProcess(repository, env=variables, timeout=llm.PATIENCE) as server:
        yield server, likeliest


def encoded(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def test_an_image_reaches_the_model_on_both_routes(vision):
    server, likeliest = vision
    red, blue = (Image.new("RGB", (40, 30), colour) for colour in ("red", "blue"))
    assert likeliest(red) != pytest.approx(likeliest(blue), abs=0.01)
    options = {"temperature": 0, "max_tokens": 1}
    fields = {"text_input": "<image>What?", "return_cumulative_logprob": True, "parameters": options | {"logprobs": 0}}
    reply = llm.generate(server, "vision", image=encoded(red), **fields).json()
    assert reply["cumulative_logprob"] == pytest.approx(likeliest(red), abs=0.002)
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded(blue)}"}}
    messages = [{"role": "user", "content": [image, {"type": "text", "text": "What?"}]}]
    with openai.OpenAI(base_url=f"http://{server.http}/v1", api_key="none", max_retries=0) as api:
        chat = api.chat.completions.create(model="vision", messages=messages, logprobs=True, **options)
    assert chat.choices[0].logprobs.content[0].logprob == pytest.approx(likeliest(blue), abs=0.002)


@pytest.mark.parametrize(
    ("text", "image", "words"),
    [
        ("<image>", "not base64!", "is not an image in base64"),
        ("<image>", "AAAA", "is none of PNG, JPEG"),
        ("<image>", encoded(Image.new("1", (9000, 9000))), "the limit is 64,000,000"),
        ("no placeholder", encoded(Image.new("RGB", (8, 8))), "image"),
    ],
    ids=["text", "noise", "huge", "unplaced"],
)
def test_a_bad_image_is_a_400(vision, text, image, words):
    reply = llm.generate(vision[0], "vision", text_input=text, image=image)
    assert reply.status_code == 400
    assert words in reply.json()["error"]


def test_a_sharded_model_is_one_instance_and_its_metrics_can_be_off(vision):
    server, _ = vision
    (group,) = httpx.get(f"http://{server.http}/v2/models/vision/config", timeout=60).json()["instance_group"]
    assert (group["kind"], group["count"]) == ("KIND_MODEL", 1)
    assert "vllm:" not in httpx.get(f"http://{server.metrics}/metrics", timeout=60).text


def test_a_request_fails_when_its_engine_dies(vision):
    """This ends the module's engine, so it comes last."""
    server, _ = vision

    def started():
        reply = httpx.get(f"http://{server.http}/v2/models/vision/stats", timeout=60)
        return reply.json()["model_stats"][0]["execution_count"]

    family = psutil.Process(server.process.pid).children(recursive=True)
    (core,) = [process for process in family if "EngineCore" in " ".join(process.cmdline())]
    core.suspend()
    before = started()
    with ThreadPoolExecutor() as pool:
        held = pool.submit(llm.generate, server, "vision", text_input="What?")
        try:
            llm.wait_for(lambda: started() > before)
        finally:
            core.kill()
        assert re.search("engine has died|worker .* exited", held.result().json()["error"])
