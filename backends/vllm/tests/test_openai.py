"""SmolLM2 on a real engine, through the official OpenAI client."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from support.llm import SMOLLM, generate

from despina_openai.schema import Function
from despina_openai.tools import _hermes_tags

# The client calls /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


class Place(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]
    capital: bool


def chat(api, **fields):
    return api.chat.completions.create(**{"model": "smollm", "messages": QUESTION, "max_tokens": 12, **fields})


def test_adapters_are_models(api):
    assert {it.id for it in api.models.list()} == {"answer", "embed", "smollm", "smollm:quiet", "smollm:noisy"}
    answers = [chat(api, model=name, temperature=0).choices[0].message.content for name in ("smollm", "smollm:noisy")]
    assert answers[0] != answers[1]


def test_a_chat_uses_the_models_own_template(api):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SMOLLM["repo_id"], revision=SMOLLM["revision"])
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=False)
    reply = chat(api, temperature=0, max_tokens=None)
    assert "Paris" in reply.choices[0].message.content
    assert (reply.choices[0].finish_reason, reply.usage.prompt_tokens) == ("stop", len(tokenizer.encode(prompt)))


def test_a_stream_says_the_same(api):
    whole = chat(api, temperature=0, logprobs=True, top_logprobs=2)
    *chunks, last = chat(api, temperature=0, logprobs=True, stream=True, stream_options={"include_usage": True})
    assert len(chunks) > 1
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
    assert last.usage == whole.usage
    tokens = whole.choices[0].logprobs.content
    assert [it.token for chunk in chunks for it in chunk.choices[0].logprobs.content] == [it.token for it in tokens]
    assert len(tokens) == whole.usage.completion_tokens
    assert all(len(it.top_logprobs) == 2 and it.top_logprobs[0].logprob == it.logprob for it in tokens)


def test_seeds_n_and_stop_strings(api):
    def texts(**fields):
        reply = api.completions.create(model="smollm", prompt="Once upon a time", max_tokens=8, **fields)
        return [choice.text for choice in reply.choices]

    assert texts(seed=1) == texts(seed=1) != texts(seed=2)
    assert len(set(texts(seed=1, n=3, temperature=1.5))) == 3
    stopped = api.completions.create(model="smollm", prompt="1, 2, 3, 4,", temperature=0, stop=", 7").choices[0]
    assert (stopped.text, stopped.finish_reason) == (" 5, 6", "stop")


@pytest.mark.parametrize("stream", [False, True])
def test_token_ids_are_echoed_with_their_logprobs(api, stream):
    from transformers import AutoTokenizer

    text = "The capital of France is"
    ids = AutoTokenizer.from_pretrained(SMOLLM["repo_id"], revision=SMOLLM["revision"]).encode(text + " Paris")
    fields = {"model": "smollm", "temperature": 0, "logprobs": 2}
    made = api.completions.create(prompt=text, max_tokens=1, **fields).choices[0]
    reply = api.completions.create(prompt=ids, max_tokens=3 if stream else 0, echo=True, stream=stream, **fields)
    first = (list(reply) if stream else [reply])[0].choices[0]
    scored, last = first.logprobs, len(ids) - 1
    assert first.text.startswith(text + " Paris") and "".join(scored.tokens) == first.text
    assert scored.text_offset == [len("".join(scored.tokens[:at])) for at in range(len(scored.tokens))]
    assert scored.token_logprobs[0] is None and all(it < 0 for it in scored.token_logprobs[1:])
    assert (made.text, scored.tokens[last]) == (" Paris", " Paris")
    assert scored.token_logprobs[last] == pytest.approx(made.logprobs.token_logprobs[0], abs=0.2)


def test_token_ids_that_the_model_lacks_are_refused(api, server):
    with pytest.raises(openai.BadRequestError, match="token id 1000000 is not in the vocabulary"):
        api.completions.create(model="smollm", prompt=[1, 1_000_000], echo=True)
    with pytest.raises(openai.BadRequestError, match="1024"):
        api.completions.create(model="smollm", prompt=[100] * 2000)
    assert "none below 0" in generate(server, "smollm", text_input="", prompt_token_ids=[-1]).text
    assert "must be empty" in generate(server, "smollm", text_input="a", prompt_token_ids=[1]).text


def test_output_follows_a_schema(api):
    reply = api.chat.completions.parse(model="smollm", messages=QUESTION, response_format=Place, temperature=0)
    assert reply.choices[0].message.parsed.city == "Paris"


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "Place"}}])
def test_a_forced_tool_call_follows_its_schema(api, choice):
    tools = [openai.pydantic_function_tool(Place)]
    reply = chat(api, tools=tools, tool_choice=choice, parallel_tool_calls=False, max_tokens=80, temperature=0)
    (call,) = reply.choices[0].message.tool_calls
    assert (call.function.name, reply.choices[0].finish_reason) == ("Place", "tool_calls")
    assert Place.model_validate_json(call.function.arguments)


def test_the_engine_accepts_the_constraint_for_strict_tools(server):
    tags = _hermes_tags([Function(name="place", parameters=Place.model_json_schema())])
    options = json.dumps({"structured_outputs": {"structural_tag": tags}, "temperature": 0, "max_tokens": 2})
    assert (
        "Paris" in generate(server, "smollm", text_input="The capital of France is", sampling_parameters=options).text
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_that_is_too_long(api, stream):
    with pytest.raises(openai.BadRequestError, match="1024") as caught:
        chat(api, messages=[{"role": "user", "content": "word " * 2000}], stream=stream)
    assert caught.value.code == "context_length_exceeded"
