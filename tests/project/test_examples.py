"""The examples, run as their README says, in a copy that starts with no weights."""

import concurrent.futures
import importlib.resources
import io
import json
import os
import re
import runpy
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import tritonclient.http
from PIL import Image
from support import minilm_reference
from tritonclient.utils import InferenceServerException

from despina.testing import ServerProcess
from despina.testing.protocols import PROTOCOLS, ask

SOURCE = Path(__file__).parents[2] / "examples"
# A photograph by danielbuechele (CC BY 2.0), which scikit-learn ships.
PHOTOGRAPH = importlib.resources.files("sklearn.datasets.images") / "china.jpg"
SENTENCES = ["The weather is lovely today.", "It's so sunny outside!", "He drove to the stadium."]


def script(path, *arguments, **environment):
    command = [sys.executable, path, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env={**os.environ, **environment})


def output_of(path, *arguments, **environment):
    result = script(path, *arguments, **environment)
    assert result.returncode == 0, result.stderr
    return result.stdout


def column(*items):
    return np.array(items, object).reshape(-1, 1)


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    listing = ("git", "ls-files", "--others", "--ignored", "--exclude-standard", "--directory")
    ignored = {SOURCE / name for name in subprocess.check_output(listing, cwd=SOURCE, text=True).splitlines()}
    folder = tmp_path_factory.mktemp("copy") / "examples"
    shutil.copytree(SOURCE, folder, ignore=lambda at, names: [name for name in names if Path(at, name) in ignored])
    return folder


def test_what_make_run_serves_answers_the_printed_curl_lines(examples):
    output_of(examples / "prepare.py", "embed")
    with ServerProcess(examples / "embed", str(examples / "models/fahrenheit")) as server:
        flags = ("--log-verbose", "1", f"--http-port={server.http.rpartition(':')[2]}")
        lines = re.findall(r"curl .*", output_of(examples / "prepare.py", "embed", *flags))
        embedded, converted = (json.loads(subprocess.check_output(shlex.split(line))) for line in lines)
    np.testing.assert_allclose(embedded["data"][0]["embedding"], minilm_reference.embed(SENTENCES[0]), atol=1e-5)
    assert converted == {"fahrenheit": 68}


class TestText:
    @pytest.fixture(scope="class")
    @classmethod
    def printed(cls, examples):
        return output_of(examples / "prepare.py")

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, examples, printed):
        with ServerProcess(examples / "models") as server:
            yield server

    def test_the_printed_curl_lines_work(self, server, printed):
        lines = re.findall(r"curl .*", printed.replace("localhost:8000", server.http))
        embedded, converted = (json.loads(subprocess.check_output(shlex.split(line))) for line in lines)
        np.testing.assert_allclose(embedded["embedding"], minilm_reference.embed(SENTENCES[0]), atol=1e-5)
        assert converted["outputs"][0]["data"] == [68, 212]

    @pytest.mark.parametrize("protocol", PROTOCOLS)
    def test_texts_of_any_length_sent_together_get_the_reference_vectors(self, server, protocol):
        texts = ["", "Ça coûte 5 € à 東京", *SENTENCES, "far more words than the model takes " * 60]
        answers = ask(server, protocol, "embed", [({"text": column(text.encode())}, ()) for text in texts])
        for text, answer in zip(texts, answers, strict=True):
            np.testing.assert_allclose(answer["embedding"][0], minilm_reference.embed(text), atol=1e-5)

    def test_similarities_are_those_in_the_sentence_transformers_quickstart(self, server):
        (answer,) = ask(server, "http", "embed", [({"text": column(*map(str.encode, SENTENCES))}, ())])
        published = [[1, 0.6660, 0.1046], [0.6660, 1, 0.1411], [0.1046, 0.1411, 1]]
        np.testing.assert_allclose(answer["embedding"] @ answer["embedding"].T, published, atol=1e-4)

    def test_text_that_is_not_utf8_is_refused(self, server):
        with pytest.raises(InferenceServerException, match=r"\[400\].*input 'text' is not UTF-8"):
            ask(server, "http", "embed", [({"text": column(b"caf\xe9")}, ())])

    def test_only_the_first_run_needs_the_network(self, examples, printed, tmp_path):
        with socket.socket() as refusing:
            refusing.bind(("127.0.0.1", 0))
            offline = {"HF_ENDPOINT": f"http://127.0.0.1:{refusing.getsockname()[1]}", "no_proxy": "127.0.0.1"}
            assert output_of(examples / "prepare.py", **offline) == printed
            result = script(examples / "prepare.py", **offline, HF_HUB_CACHE=str(tmp_path))
        assert result.returncode == 1
        assert re.fullmatch(r"Could not download Xenova/all-MiniLM-L6-v2 from Hugging Face .*\n", result.stderr)


class TestImage:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, examples):
        output_of(examples / "prepare.py", "image")
        with ServerProcess(examples / "image/models") as server:
            yield server

    def test_the_client_names_what_a_photograph_shows(self, examples, server):
        lines = output_of(examples / "image/client.py", PHOTOGRAPH, "--url", server.http).splitlines()
        assert len(lines) == 5
        assert lines[0].endswith("%  palace")

    @pytest.mark.parametrize("protocol", PROTOCOLS)
    def test_a_photograph_is_read_however_it_was_saved(self, server, protocol):
        def jpeg(image, **options):
            image.save(file := io.BytesIO(), "JPEG", quality=100, subsampling=0, **options)
            return file.getvalue()

        photograph = Image.open(PHOTOGRAPH)
        upright = Image.Exif()
        upright[0x0112] = 6  # Orientation: turn it clockwise.
        sideways = jpeg(photograph.transpose(Image.Transpose.ROTATE_90), exif=upright)
        files = column(jpeg(photograph), sideways, jpeg(photograph.convert("CMYK")), jpeg(photograph, progressive=True))
        (answer,) = ask(server, protocol, "classify", [({"jpeg": files}, ())])
        assert answer["labels"][:, 0].tolist() == [b"palace"] * 4
        np.testing.assert_allclose(answer["scores"][1:, 0], answer["scores"][0, 0], atol=0.02)

    def test_a_png_file_gives_what_its_visible_pixels_do(self, server):
        def png(image):
            image.save(file := io.BytesIO(), "PNG")
            return file.getvalue()

        photograph = Image.open(PHOTOGRAPH)
        grey, hidden = photograph.convert("L"), photograph.copy()
        hidden.putalpha(0)
        deep, white = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), Image.new("RGB", grey.size, "white")
        files = column(PHOTOGRAPH.read_bytes(), *map(png, (photograph, grey, deep, white, hidden)))
        (answer,) = ask(server, "http", "classify", [({"jpeg": files}, ())])
        np.testing.assert_allclose(answer["scores"][0::2], answer["scores"][1::2], atol=1e-4)

    @pytest.mark.parametrize(("part", "reason"), [(slice(1, None), "not a JPEG"), (slice(50_000), "truncated")])
    def test_a_damaged_file_is_refused(self, server, part, reason):
        damaged = PHOTOGRAPH.read_bytes()[part]
        with pytest.raises(InferenceServerException, match=rf"\[400\].*cannot read input 'jpeg'.*{reason}"):
            ask(server, "http", "classify", [({"jpeg": column(damaged)}, ())])


class TestStream:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, examples):
        with ServerProcess(examples / "stream/models") as server:
            yield server

    def test_the_client_shows_that_state_is_carried(self, examples, server):
        printed = output_of(examples / "stream/client.py", "--url", server.http)
        with_state, without = map(float, re.findall(r"\d+\.\d+", printed))
        assert with_state < 1e-5
        assert without > 0.1

    def test_concurrent_chunked_streams_equal_the_whole(self, examples, server):
        stream = runpy.run_path(str(examples / "stream/client.py"))["stream"]
        signals = np.random.default_rng(0).normal(size=(6, 60, 4)).astype(np.float32)

        def in_chunks(signal, count):
            with tritonclient.http.InferenceServerClient(server.http) as client:
                return stream(client, np.array_split(signal, count))

        with concurrent.futures.ThreadPoolExecutor(len(signals)) as pool:
            chunked = list(pool.map(in_chunks, signals, [1, 7, 20, 20, 20, 60]))
        session = onnxruntime.InferenceSession(examples / "stream/models/gru/1/model.onnx")
        (whole,) = session.run(["features"], {"frames": signals, "state_in": np.zeros((6, 8), np.float32)})
        np.testing.assert_allclose(chunked, whole, atol=1e-5)


def test_the_committed_models_are_what_their_script_makes(tmp_path):
    files = ["models/fahrenheit/1/model.onnx", "stream/models/gru/1/model.onnx"]
    for file in files:
        (tmp_path / file).parent.mkdir(parents=True)
    output_of(shutil.copy(SOURCE / "make_small_models.py", tmp_path))
    for file in files:
        assert onnx.load(tmp_path / file) == onnx.load(SOURCE / file)
