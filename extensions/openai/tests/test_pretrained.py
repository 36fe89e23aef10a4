"""Three pretrained models, served by their ids, through OpenAI's and Cohere's own clients."""

import io
from pathlib import Path

import cohere
import httpx
import numpy as np
import openai
import pytest
import soundfile
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import pipeline

from despina.testing import ServerProcess

IDS = ("sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2", "openai/whisper-tiny")
EMBED, RERANK, WHISPER = (each.partition("/")[2] for each in IDS)
SPEECH = Path(__file__).parents[3] / "backends/huggingface/tests/data/speech.ogg"
QUERY = "How many people live in Berlin?"
TEXTS = ["Berlin is known for its museums.", "Grüße aus Köln", "Berlin has 3.5 million people.", "very long " * 400]


@pytest.fixture(scope="module")
def url():
    with ServerProcess(*(f"hf://{each}" for each in IDS)) as server:
        yield f"http://{server.http}"
    assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def api(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=300) as client:
        yield client


@pytest.fixture(scope="module")
def embedder():
    return SentenceTransformer(IDS[0], device="cpu")


def vectors(api, texts, **fields):
    return [item.embedding for item in api.embeddings.create(model=EMBED, input=texts, **fields).data]


def test_embeddings_are_the_librarys_and_say_what_was_read(api, embedder):
    reply = api.embeddings.create(model=EMBED, input=TEXTS)
    np.testing.assert_allclose([item.embedding for item in reply.data], embedder.encode(TEXTS), atol=1e-5)
    tokens = embedder.tokenizer(TEXTS, truncation=True, max_length=embedder.max_seq_length)["input_ids"]
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, tokens))
    assert [item.model_extra for item in reply.data] == [{}, {}, {}, {"truncated": True}]


def test_dimensions_and_prompts_act_as_in_the_library(api, embedder):
    texts = TEXTS[:3]
    shortened = embedder.encode(texts, truncate_dim=64, normalize_embeddings=True)
    np.testing.assert_allclose(vectors(api, texts, dimensions=64), shortened, atol=1e-5)
    prompted = embedder.encode(texts, prompt="query: ")
    np.testing.assert_allclose(vectors(api, texts, extra_body={"prompt": "query: "}), prompted, atol=1e-5)
    as_query = vectors(api, texts, extra_body={"input_type": "search_query"})
    np.testing.assert_allclose(as_query, embedder.encode_query(texts), atol=1e-5)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"dimensions": 385}, "at most 384 dimensions"),
        ({"extra_body": {"prompt_name": "qeury"}}, "qeury"),
        ({"extra_body": {"prompt": "a", "input_type": "query"}}, "either 'prompt' or 'input_type'"),
        ({"input": ["a"] * 258 + TEXTS[3:], "extra_body": {"truncate": False}}, "counting from item 256, row 2"),
        ({"model": RERANK}, "its task is rerank, which is served at /v1/rerank"),
        ({"model": WHISPER}, "its task is transcription"),
    ],
)
def test_what_an_embedding_model_cannot_do_is_refused(api, refusal, fields, words):
    assert words in refusal(api.embeddings.create, **{"model": EMBED, "input": "a", **fields}).message


@pytest.fixture(scope="module")
def logits():
    pairs = [(QUERY, text) for text in TEXTS]
    return torch.tensor(CrossEncoder(IDS[1], device="cpu").predict(pairs, activation_fn=torch.nn.Identity()))


def test_both_of_coheres_clients_get_the_librarys_scores(url, logits):
    order = logits.argsort(descending=True).tolist()
    second = cohere.ClientV2("none", base_url=url).rerank(model=RERANK, query=QUERY, documents=TEXTS)
    assert [each.index for each in second.results] == order
    assert [each.relevance_score for each in second.results] == pytest.approx(logits[order].sigmoid(), rel=1e-3)
    assert second.meta.tokens.input_tokens > 512 and second.meta.warnings[0].startswith("1 of the 4 documents")

    documents = [{"text": text, "source": f"page {index}"} for index, text in enumerate(TEXTS)]
    first = cohere.Client("none", base_url=url).rerank(query=QUERY, documents=documents, top_n=1, return_documents=True)
    (best,) = first.results
    assert (best.index, best.document.text, best.document.source) == (2, TEXTS[2], "page 2")
    assert best.relevance_score == pytest.approx(second.results[0].relevance_score, rel=1e-3)

    cut = cohere.ClientV2("none", base_url=url).rerank(model=RERANK, query=QUERY, documents=TEXTS, max_tokens_per_doc=9)
    assert cut.meta.tokens.input_tokens < 100
    with pytest.raises(cohere.BadRequestError, match="its task is embedding"):
        cohere.ClientV2("none", base_url=url).rerank(model=EMBED, query=QUERY, documents=TEXTS)


def test_a_request_in_jinas_form_gets_an_answer_in_jinas(url, logits):
    body = {"model": RERANK, "query": QUERY, "documents": TEXTS, "top_n": 1, "return_documents": True}
    answer = httpx.post(f"{url}/v1/rerank", json=body | {"raw_scores": True}, timeout=300).json()
    score = pytest.approx(logits[2].item(), abs=1e-3)
    assert answer["results"] == [{"index": 2, "relevance_score": score, "document": {"text": TEXTS[2]}}]
    assert answer["model"] == RERANK and answer["usage"]["total_tokens"] > 512


def test_a_recording_gets_the_librarys_text_and_timestamps(api, refusal):
    samples, rate = soundfile.read(SPEECH, dtype="float32")
    soundfile.write(wave := io.BytesIO(), samples, rate, format="WAV", subtype="FLOAT")
    library, options = pipeline("automatic-speech-recognition", IDS[2], device="cpu"), {"language": "en"}
    text = library(samples, generate_kwargs=options)["text"].strip()
    chunks = library(samples, generate_kwargs=options, return_timestamps=True)["chunks"]

    def transcribe(**fields):
        return api.audio.transcriptions.create(model=WHISPER, file=("a.wav", wave.getvalue()), **options, **fields)

    plain = transcribe()
    assert (plain.text, plain.usage.seconds) == (text, pytest.approx(len(samples) / rate, abs=1e-3))
    verbose = transcribe(response_format="verbose_json", timestamp_granularities=["segment", "word"])
    assert [(it.start, it.text) for it in verbose.segments] == [
        (it["timestamp"][0], it["text"].strip()) for it in chunks
    ]
    assert verbose.language == "english" and " ".join(it.word for it in verbose.words) == verbose.text
    refusal(api.audio.transcriptions.create, model=WHISPER, file=("a.wav", b"no sound"))
    assert refusal(api.audio.transcriptions.create, model=EMBED, file=SPEECH).param == "model"


def test_each_model_is_listed(api):
    assert {model.id for model in api.models.list()} == {EMBED, RERANK, WHISPER}
