"""The MiniLM ensemble behind `/v1/embeddings`."""

import httpx
import numpy as np
import pytest
from openai.types import CreateEmbeddingResponse

from despina_openai.embeddings import prompt_name

TEXTS = ["The weather is lovely today.", "It is so sunny outside!", "Grüße aus Köln"]


def direct(server, text):
    return httpx.post(f"http://{server.http}/v2/models/embed/generate", json={"text": text}, timeout=60).json()[
        "embedding"
    ]


def test_both_encodings_give_the_ensembles_own_vectors(api, openai_server):
    expected = [direct(openai_server, text) for text in TEXTS]
    # Unless told otherwise, the client asks for base64 and decodes it.
    packed = api.embeddings.create(model="embed", input=TEXTS)
    raw = api.embeddings.with_raw_response.create(model="embed", input=TEXTS, encoding_format="float", dimensions=384)
    for reply in (packed, CreateEmbeddingResponse.model_validate_json(raw.content)):
        assert [item.index for item in reply.data] == [0, 1, 2]
        np.testing.assert_allclose([item.embedding for item in reply.data], expected, atol=1e-5)
    (alone,) = api.embeddings.create(model="embed", input=TEXTS[0]).data
    np.testing.assert_allclose(alone.embedding, expected[0], atol=1e-5)


def test_more_texts_than_a_batch_holds_keep_their_order(api, openai_server):
    texts = [f"number {index}" for index in range(70)]
    data = api.embeddings.create(model="embed", input=texts).data
    assert len(data) == 70
    for index in (0, 31, 32, 69):
        np.testing.assert_allclose(data[index].embedding, direct(openai_server, texts[index]), atol=1e-5)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"dimensions": 128}, "dimensions"),
        ({"input": [1, 2, 3]}, "input"),
        ({"input": ["a", [1]]}, "input"),
        ({"input": ""}, "input"),
        ({"input": []}, "input"),
        ({"input": ["a"] * 2049}, "input"),
        ({"extra_body": {"input_type": "query"}}, "input_type"),
        ({"model": "parrot"}, "model"),
        ({"model": "tokenizer"}, "model"),
    ],
)
def test_what_cannot_be_honoured_is_refused(api, refusal, fields, param):
    assert refusal(api.embeddings.create, **{"model": "embed", "input": "a", **fields}).param == param


@pytest.mark.parametrize(
    ("input_type", "prompts", "expected"),
    [
        ("passage", {"query": "query: ", "document": "", "passage": "passage: "}, "passage"),
        ("document", {"query": "", "document": "", "search_document": "search_document: "}, "search_document"),
        ("search_query", {"query": "", "document": ""}, "query"),
        ("clustering", {}, "clustering"),
    ],
)
def test_an_input_type_finds_the_models_own_prompt(input_type, prompts, expected):
    assert prompt_name(input_type, prompts) == expected
