"""Each task on a real model, through `predict` on one server, against the model's own library."""

import base64
import concurrent.futures
import io
import json
from pathlib import Path

import httpx
import numpy as np
import pytest
import soundfile
import soxr
import torch
import transformers
from huggingface_hub import snapshot_download
from PIL import Image
from sentence_transformers import CrossEncoder, SentenceTransformer
from sklearn.datasets import load_sample_image
from support.loader import parameters as config_of

from despina.testing import ServerProcess
from despina_huggingface.inspection import plan_folder

MODELS = {
    "embedding": "sentence-transformers/all-MiniLM-L6-v2",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "text-classification": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "zero-shot-classification": "cross-encoder/nli-MiniLM2-L6-H768",
    "token-classification": "dslim/bert-base-NER",
    "question-answering": "distilbert/distilbert-base-cased-distilled-squad",
    "image-classification": "microsoft/resnet-50",
    "transcription": "openai/whisper-tiny",
    "ctc": "facebook/wav2vec2-base-960h",
}
TEXTS = [
    "A cat sits on the mat.",
    "",
    "Wolfgang Amadeus Müller-Lüdenscheidt flew to 東京 for Hugging Face Inc. 🙂",
    "No",
]
# Exporting these would take most of the time here. Small generated models cover their export.
ON_PYTORCH = ("text-classification", "zero-shot-classification", "token-classification", "question-answering")
FILLER = "The committee met again and talked about the budget for a while. "
SPEECH = Path(__file__).parent / "data" / "speech.ogg"
"""Made by eSpeak NG."""


@pytest.fixture(scope="module")
def folders():
    patterns = ["*.json", "*.txt", "model.safetensors"]
    return {name: Path(snapshot_download(model, allow_patterns=patterns)) for name, model in MODELS.items()}


@pytest.fixture(scope="module")
def server(folders, load, cache, tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    for name, folder in folders.items():
        (repository / name).mkdir()
        (repository / name / "1").symlink_to(folder)
        if name in ON_PYTORCH:
            (repository / name / "config.pbtxt").write_text(config_of(runtime="pytorch"))
    # The server converts the other model by itself. For this one, that saves importing PyTorch again.
    load(folders["rerank"])
    env = {"DESPINA_CACHE": str(cache), "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    with ServerProcess(repository, "--hosting=thread", env=env) as server:
        yield server
        assert server.stop() == 0


@pytest.fixture(scope="module")
def http(server):
    with httpx.Client(base_url=f"http://{server.http}/v2/models/", timeout=300, trust_env=False) as client:
        yield client


def post(http, model, body, **parameters):
    query = {f"parameters.{name}": json.dumps(value) for name, value in parameters.items()}
    return http.post(f"{model}/predict", json=body, params=query)


def predict(http, model, body, **parameters):
    reply = post(http, model, body, **parameters)
    assert reply.is_success, reply.text
    return reply.json()


def refusal(http, model, body, **parameters):
    reply = post(http, model, body, **parameters)
    assert reply.status_code == 400, reply.text
    return reply.json()["error"]


def assert_ranked(found, expected):
    assert [each["label"] for each in found] == [each["label"] for each in expected]
    assert [each["score"] for each in found] == pytest.approx([each["score"] for each in expected], abs=1e-4)


def file(data):
    return f"data:;base64,{base64.b64encode(data).decode()}"


def test_each_models_task_is_told_from_its_files(folders, http):
    for name, folder in folders.items():
        task = "transcription" if name == "ctc" else name
        assert (
            plan_folder(folder).task == http.get(f"{name}/config").json()["parameters"]["task"]["string_value"] == task
        )
        runtime = "onnxruntime" if name in ("embedding", "rerank") else "pytorch"
        assert http.get(name).json()["properties"]["runtime"] == runtime


def test_embeddings(folders, http):
    library, texts = SentenceTransformer(str(folders["embedding"]), device="cpu"), [*TEXTS, FILLER * 30]
    answers = predict(http, "embedding", texts)
    np.testing.assert_allclose([each["embedding"] for each in answers], library.encode(texts), atol=1e-5)
    assert [each["tokens"] for each in answers] == library.preprocess(texts)["attention_mask"].sum(1).tolist()
    assert [each["truncated"] for each in answers] == [False] * 4 + [True]
    assert "392 tokens, and the model reads at most 256" in refusal(
        http, "embedding", {"text": texts[4]}, truncate=False
    )
    assert "is 385, and the model has 384" in refusal(http, "embedding", {"text": "a"}, dimensions=385)
    assert "did you mean 'dimensions'" in refusal(http, "embedding", {"text": "a"}, dimension=2)
    assert "has no prompt named 'code'" in refusal(http, "embedding", {"text": "a"}, prompt_name="code")
    assert "row 1: input 'text' has 1,000,001 bytes" in refusal(http, "embedding", ["a", "a" * 1_000_001])


def test_concurrent_requests_get_their_own_answers_beside_bad_ones(server, http):
    texts = [f"{number} " * (number % 5 + 1) for number in range(24)] + [FILLER * 2000]
    alone = [predict(http, "embedding", {"text": text})["embedding"] for text in texts]
    bad = b'{"inputs": [{"name": "text", "datatype": "BYTES", "shape": [1, 1], "parameters": {"binary_data_size": 5}}]}'

    def ask(text):
        head = {"Inference-Header-Content-Length": str(len(bad))}
        reply = http.post("embedding/infer", content=bad + b"\1\0\0\0\xff", headers=head)
        assert reply.status_code == 400 and "input 'text' is not UTF-8" in reply.text
        return predict(http, "embedding", {"text": text})["embedding"]

    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        np.testing.assert_allclose(list(threads.map(ask, texts)), alone, atol=1e-5)
    page = httpx.get(f"http://{server.metrics}/metrics", trust_env=False).text
    assert 'huggingface_tokens_total{model="embedding"' in page and "huggingface_batch_seconds_sum" in page


def test_reranking(folders, http):
    pairs = [("Where is the cat?", text) for text in (*TEXTS, FILLER * 50)]
    answers = predict(http, "rerank", [{"query": query, "document": document} for query, document in pairs])
    expected = CrossEncoder(str(folders["rerank"]), device="cpu").predict(pairs)
    np.testing.assert_allclose([each["score"] for each in answers], expected, atol=1e-4)
    assert [each["truncated"] for each in answers] == [False] * 4 + [True]


def test_text_classification(folders, http):
    name = "text-classification"
    library = transformers.pipeline(name, str(folders[name]), top_k=None, device="cpu")
    for answer, expected in zip(predict(http, name, TEXTS), library(TEXTS), strict=True):
        assert_ranked(answer["scores"], expected)
    for pair in ({"text": "Good.", "text_pair": "Or was it bad?"}, {"text": "So so.", "text_pair": ""}):
        assert_ranked(predict(http, name, pair)["scores"], library([pair])[0])
    assert predict(http, name, pair)["tokens"] == len(library.tokenizer("So so.", "")["input_ids"])
    turning = {"text": "wonderful " * 520 + "terrible " * 2480}
    assert "3002 tokens, and the model reads at most 512" in refusal(http, name, turning)
    answer = predict(http, name, turning, truncate=True)
    assert (answer["tokens"], answer["truncated"]) == (512, True)
    assert_ranked(answer["scores"], library([turning["text"]], truncation=True)[0])


@pytest.mark.parametrize(
    ("text", "labels", "parameters"),
    [
        ("The striker scored twice.", ["politics", "sport", "cooking"], {}),
        (
            "The striker scored twice.",
            ["news", "sport"],
            {"multi_label": True, "hypothesis_template": "It is about {}"},
        ),
        (FILLER * 50, ["money"], {}),
    ],
    ids=["one label", "several", "too long"],
)
def test_zero_shot_classification(text, labels, parameters, folders, http):
    name = "zero-shot-classification"
    expected = transformers.pipeline(name, str(folders[name]), device="cpu")(text, labels, **parameters)
    answer = predict(http, name, {"text": text, "labels": labels}, **parameters)
    ranked = zip(expected["labels"], expected["scores"], strict=True)
    assert_ranked(answer["scores"], [{"label": label, "score": score} for label, score in ranked])
    assert answer["truncated"] == (len(text) > 100)
    assert "has 0 labels" in refusal(http, name, {"text": text, "labels": []})
    assert "a label makes" in refusal(http, name, {"text": text, "labels": [FILLER * 50]})


def test_entities(folders, http):
    name = "token-classification"
    library = transformers.pipeline(name, str(folders[name]), device="cpu")
    long = f"{FILLER * 36} Angela Merkel came. {FILLER * 8} She left for Reykjavik."
    for strategy, texts in {"simple": [*TEXTS, long], "first": TEXTS, "max": TEXTS, "average": TEXTS}.items():
        for text, answer in zip(texts, predict(http, name, texts, aggregation_strategy=strategy), strict=True):
            expected = library(text, aggregation_strategy=strategy, stride=128)
            assert answer["entities"] == [each | {"score": pytest.approx(each["score"], abs=1e-4)} for each in expected]
            assert text != long or answer["entities"][-1]["end"] == len(long) - 1


def test_question_answering(folders, http):
    name, question = "question-answering", "Where does Ada live?"
    context = "Ada Lovelace works at a bank. She lives in Reykjavik with two cats."
    tokenizer = transformers.AutoTokenizer.from_pretrained(folders[name])
    encoded = tokenizer(question, context, return_tensors="pt")
    with torch.inference_mode():
        logits = transformers.AutoModelForQuestionAnswering.from_pretrained(folders[name])(**encoded)
    start = encoded.token_to_chars(int(logits.start_logits.argmax())).start
    end = encoded.token_to_chars(int(logits.end_logits.argmax())).end
    contexts = (context, FILLER * 40 + context + FILLER * 2)
    short, long = predict(http, name, [{"question": question, "context": each} for each in contexts])
    assert (short["answer"], short["start"], short["end"]) == ("Reykjavik", start, end)
    assert (long["answer"], long["start"]) == ("Reykjavik", len(FILLER) * 40 + start)
    # Transformers 5 has no pipeline for this. These are the scores of the one in 4.57.
    assert (short["score"], long["score"]) == pytest.approx((0.993596, 0.985339), abs=1e-4)
    assert "input 'context' has no words" in refusal(http, name, {"question": question, "context": " "})
    assert "the question has 260 tokens" in refusal(http, name, {"question": FILLER * 20, "context": FILLER * 40})


def test_image_classification(folders, http):
    name, photo = "image-classification", Image.fromarray(load_sample_image("flower.jpg"))
    library = transformers.pipeline(name, str(folders[name]), device="cpu")
    (turned := Image.Exif())[0x0112] = 6
    for image, arguments in ((photo, {"format": "JPEG", "exif": turned}), (photo.convert("LA"), {"format": "PNG"})):
        image.save(data := io.BytesIO(), **arguments)
        reply = http.post(f"{name}/predict?top=3", files={"image": data.getvalue()})
        assert_ranked(reply.json()["scores"], library(Image.open(data), top_k=3))
    Image.fromarray(np.asarray(grey := photo.convert("L")) * np.uint16(257)).save(deep := io.BytesIO(), "PNG")
    reply = http.post(f"{name}/predict?top=3", files={"image": deep.getvalue()})
    assert_ranked(reply.json()["scores"], library(grey, top_k=3))
    assert "row 1: input 'image' is not a PNG" in refusal(http, name, [file(data.getvalue()), file(b"hello")])
    assert "cannot be read" in refusal(http, name, [file(data.getvalue()[:5000])])
    Image.new("1", (60000, 1)).save(thin := io.BytesIO(), "PNG")
    assert "is 60000 by 1, and the limit is" in refusal(http, name, [file(thin.getvalue())])


def wav(samples, rate=16000, **arguments):
    soundfile.write(data := io.BytesIO(), samples, rate, **{"format": "WAV", "subtype": "FLOAT"} | arguments)
    return {"audio": file(data.getvalue())}


def test_whisper(folders, http):
    name, samples = "transcription", soundfile.read(SPEECH, dtype="float32")[0]
    library = transformers.pipeline("automatic-speech-recognition", str(folders[name]), device="cpu")
    answer = http.post(f"{name}/predict", files={"audio": SPEECH.read_bytes()}).json()
    assert answer["text"] == library(samples)["text"].strip() and "going to the park" in answer["text"]
    assert (answer["language"], answer["duration"]) == ("english", pytest.approx(len(samples) / 16000))

    stereo = np.stack([soxr.resample(samples, 16000, 44100)] * 2, axis=1)
    words = predict(http, name, wav(stereo, 44100, format="MP3", subtype=None), language="en", timestamps="word")
    assert "going to the park" in " ".join(each["text"] for each in words["segments"])

    long = np.concatenate([samples, np.zeros(27 * 16000, np.float32), samples])
    answer = predict(http, name, wav(long), language="English", timestamps="segment")
    expected = library(long, return_timestamps=True, generate_kwargs={"language": "en", "task": "transcribe"})
    assert answer["text"] == expected["text"].strip() and answer["text"].count("park") == 2
    assert [(each["start"], each["end"]) for each in answer["segments"]] == [c["timestamp"] for c in expected["chunks"]]
    assert "does not know the language 'klingon'" in refusal(http, name, wav(samples), language="klingon")
    assert "cannot be read as a WAV, MP3, FLAC or Ogg" in refusal(http, name, {"audio": file(b"hello")})


def test_ctc(folders, http):
    samples = soundfile.read(SPEECH, dtype="float32")[0]
    library = transformers.pipeline("automatic-speech-recognition", str(folders["ctc"]), device="cpu")
    expected, answer = library(samples, return_timestamps="word"), predict(http, "ctc", wav(samples), timestamps="word")
    assert answer["text"] == expected["text"] and len(answer["segments"]) == len(expected["chunks"]) > 5
    assert predict(http, "ctc", wav(samples[:3]))["duration"] == pytest.approx(3 / 16000)
    assert "is for Whisper" in refusal(http, "ctc", wav(samples), language="en")
