"""Limits, the budget of bytes and tracing, as they apply to the predict routes."""

import base64
import contextlib
import io
import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from PIL import Image
from support import onnx_models
from support.tools_models import python_model

from benchmarks.workloads import tensor
from despina.plugins.errors import Cancelled, InvalidArgument
from despina.testing import ServerProcess, write_model
from despina.testing.rig import wait_until
from despina_predict import images
from despina_predict.answers import Style
from despina_predict.codec import Codec
from despina_predict.rows import Decoding


def picture(side):
    Image.new("L", (side, side)).save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("bounds")


@pytest.fixture(scope="module")
def http(folder):
    models = folder / "models"
    write_model(models, "same", "max_batch_size: 64", {"1/model.onnx": onnx_models.identity("FP32", [None, 1])})
    config = f"max_batch_size: 1\n{tensor('input', 'x', [1])}{tensor('output', 'y', [25000])}"
    python_model(models, "grow", config, "x", "return reply(y=np.zeros((1, 25000), np.float32))")
    config = f"max_batch_size: 1\n{tensor('input', 'x', [3, 224, 224])}{tensor('output', 'y', [1])}"
    body = f"""
        import pathlib
        pathlib.Path({str(folder / "entered")!r}).touch()
        while not pathlib.Path({str(folder / "gate")!r}).exists():
            time.sleep(0.005)
        return reply(y=np.ones((1, 1), np.float32))
        """
    python_model(models, "gated", config, "x", body)
    limits = ("--max-pending-bytes=1000000", "--http-max-input-size=1000000")
    tracing = (f"--trace-config=triton,file={folder / 'trace.json'}", "--trace-config=rate=1")
    with (
        ServerProcess(models, *limits, *tracing) as server,
        httpx.Client(base_url=f"http://{server.http}", timeout=60, trust_env=False) as client,
    ):
        yield client
    assert "Traceback" not in server.log


def test_decoded_tensors_count_against_the_budget_until_they_are_answered(http, folder):
    def send(body):
        return http.post("/v2/models/gated/predict", json=body)

    row = {"x": picture(2)}  # A hundred bytes, whose tensor has 600 kB.
    with ThreadPoolExecutor() as threads:
        try:
            first = threads.submit(send, row)
            wait_until((folder / "entered").exists, "the first request")
            for body in (row, [row]):
                reply = send(body)
                assert reply.status_code == 503 and "max-pending-bytes" in reply.json()["error"]
        finally:
            (folder / "gate").touch()
    assert first.result().json() == {"y": 1}
    assert send([row]).json() == [{"y": 1}]


def test_a_short_list_cannot_gather_outputs_without_end(http):
    reply = http.post("/v2/models/grow/predict", json=[1] * 1000)
    assert reply.status_code == 400 and "outputs exceed the maximum of 1000000 bytes" in reply.json()["error"]
    assert http.get("/v2/models/grow/stats").json()["model_stats"][0]["inference_count"] < 20
    assert len(http.post("/v2/models/grow/predict", json=[1] * 3).json()) == 3


def test_many_small_rows_count_as_their_batches_do(http):
    rows = list(range(10000))
    assert http.post("/v2/models/same/predict", json=rows).json() == [{"y": row} for row in rows]


def test_each_batch_is_traced(http, folder):
    def traced(request_id):
        with contextlib.suppress(OSError, ValueError):  # The file is being written.
            records = json.loads((folder / "trace.json").read_text())
            ids = [record["id"] for record in records if record.get("request_id") == request_id]
            stamps = [(each["id"], stamp["name"]) for each in records for stamp in each.get("timestamps", ())]
            return [number for number in ids if {(number, "HTTP_RECV_START"), (number, "COMPUTE_END")} <= {*stamps}]
        return []

    http.post("/v2/models/same/trace/setting", json={"trace_level": ["TIMESTAMPS"]}).raise_for_status()
    http.post("/v2/models/same/predict?id=row", json={"x": 1}).raise_for_status()
    http.post("/v1/models/same:predict?id=list", json={"instances": [1] * 130}).raise_for_status()
    wait_until(lambda: (len(traced("row")), len(traced("list"))) == (1, 3), "the traces")


def decode(rows, hung_up=lambda: False):
    metadata = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [-1, 2, 2]}]}
    config = {"max_batch_size": 4, "input": [{"name": "x", "optional": True}]}
    codec = Codec("model", {"signature": "", "metadata": metadata, "config": config}, Style())
    return codec.decode(json.dumps(rows).encode(), "", Decoding(10000), one_by_one=False, hung_up=hung_up)


def test_the_images_of_a_request_share_a_budget_of_pixels(monkeypatch):
    monkeypatch.setattr(images, "MAX_REQUEST_PIXELS", 250)
    for _ in range(2):
        assert decode([picture(10)] * 2).batches[0][0] == 2
    with pytest.raises(InvalidArgument, match=r"row 2: .* more than 250 pixels in all"):
        decode([picture(10)] * 3)


def test_decoding_stops_at_a_hang_up():
    with pytest.raises(Cancelled):
        decode([picture(2), "no picture"], iter([False, True]).__next__)


def test_rows_with_no_inputs_are_bounded_too():
    with pytest.raises(InvalidArgument, match="exceeds the maximum"):
        decode([{}] * 1000)
