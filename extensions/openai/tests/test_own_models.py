"""Python models that rerank and transcribe, and the forms that only a small model can try quickly."""

import httpx
import pytest


@pytest.fixture
def post(openai_server):
    return lambda path, **options: httpx.post(f"http://{openai_server.http}{path}", timeout=60, **options)


def test_documents_are_ordered_across_batches(post):
    documents = [{"title": "a" * size, "body": "b"} for size in (1, 5, 3, 4, 2)]
    body = {"query": "?", "documents": documents, "rank_fields": ["title"], "top_n": 3}
    assert post("/v2/rerank", json=body).json()["results"] == [
        {"index": index, "relevance_score": score} for index, score in ((1, 5), (3, 4), (2, 3))
    ]
    both = post("/v1/rerank", json=body | {"rank_fields": ["title", "body"], "return_documents": True}).json()
    assert both["results"][0]["document"] == {"text": "title: aaaaa\nbody: b", **documents[1]}
    assert post("/v1/rerank", json=body | {"documents": []}).json()["results"] == []


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"documents": [{"title": "a"}]}, "documents"),
        ({"documents": ["a"] * 10_001}, "documents"),
        ({"documents": ["a"] * 4000, "query": "q" * 10_000}, "query"),
        ({"max_chunks_per_doc": 2}, "max_chunks_per_doc"),
        ({"max_tokens_per_doc": 2}, "max_tokens_per_doc"),
        ({"model": "embed"}, "model"),
    ],
)
def test_what_a_reranker_cannot_honour_is_refused(post, fields, param):
    reply = post("/v2/rerank", json={"query": "?", "documents": ["a"], **fields})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


def test_a_transcript_comes_in_each_format(api):
    def create(route=api.audio.transcriptions, **fields):
        return route.create(model="listener", file=("a.wav", b"1 < 2\n\n--> x"), **fields)

    assert create().text == create(api.audio.translations).text == "1 < 2\n\n--> x"
    assert create(response_format="text") == "1 < 2\n\n--> x\n"
    assert create(response_format="srt") == "1\n00:00:00,250 --> 01:01:01,500\n1 < 2 --> x\n\n"
    assert create(response_format="vtt") == "WEBVTT\n\n00:00:00.250 --> 01:01:01.500\n1 &lt; 2 --&gt; x\n\n"
    delta, done = create(stream=True)
    assert delta.delta == done.text == "1 < 2\n\n--> x"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"language": "en"}, "language"),
        ({"temperature": 2}, "temperature"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities"),
        ({"include": ["logprobs"]}, "include"),
        ({"file": ("a.wav", b"")}, "file"),
    ],
)
def test_what_a_transcriber_cannot_honour_is_refused(api, refusal, fields, param):
    fields = {"model": "listener", "file": ("a.wav", b"a"), **fields}
    assert refusal(api.audio.transcriptions.create, **fields).param == param


def test_a_body_that_is_no_form_is_explained(post):
    path, form = "/v1/audio/transcriptions", {"content-type": "multipart/form-data; boundary=b"}
    assert "curl -F" in post(path, json={}).text
    assert (
        "ends before"
        in post(path, content=b'--b\r\ncontent-disposition: form-data; name="a"\r\n\r\n', headers=form).text
    )
    assert "with a filename" in post(path, files={"file": (None, "a.wav"), "model": (None, "listener")}).text
    assert "more than 32 parts" in post(path, files=[(f"a{n}", (None, "a")) for n in range(40)]).text
