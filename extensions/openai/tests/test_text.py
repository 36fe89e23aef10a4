"""Completions and chat through the official client."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from openai.types import Completion, EmbeddingCreateParams, completion_create_params
from openai.types.chat import ChatCompletion, ChatCompletionAssistantMessageParam, ChatCompletionChunk
from openai.types.chat import completion_create_params as chat_params

from despina.testing import ServerProcess
from despina_openai.logprobs import Candidate, for_completion, for_prompt
from despina_openai.schema import ChatRequest, CompletionRequest, EmbeddingRequest, Message

# The client calls /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")


def user(text):
    return [{"role": "user", "content": text}]


def sent(api, model="parrot", messages=None, **fields):
    """What the model got for a chat request."""
    reply = api.chat.completions.create(model=model, messages=messages or user("hi"), **fields)
    return json.loads(reply.choices[0].message.content)


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_only_models_that_follow_a_convention_are_listed(api):
    texts = {"parrot", "picky", "hermes", "mistral", "shout", "counted"}
    assert {it.id for it in api.models.list()} == {*texts, "embed", "ranker", "listener"}
    assert api.models.retrieve("shout").id == "shout"
    assert api.models.retrieve("fahrenheit").ready is True  # As KServe v1 asks it, of any model.
    for name in ("parot", "parrot:adapter", "org/name"):
        with pytest.raises(openai.NotFoundError) as caught:
            api.models.retrieve(name)
        assert caught.value.code == "model_not_found"


def test_a_chat_has_the_shape_that_the_client_declares(api):
    raw = api.chat.completions.with_raw_response.create(model="parrot", messages=user("SAY<Grüße, 世界!>SAID"))
    reply = ChatCompletion.model_validate_json(raw.content)
    assert (reply.model, reply.choices[0].finish_reason) == ("parrot", "stop")
    assert reply.choices[0].message.content == "Grüße, 世界!"
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (4, 6, 10)


def test_a_stream_mends_characters_that_the_model_cut_and_ends_with_usage(openai_server):
    body = {"model": "parrot", "messages": user("SAY<Grüße, 世界!>SAID"), "stream": True}
    reply = httpx.post(
        f"http://{openai_server.http}/v1/chat/completions",
        content=json.dumps(body | {"stream_options": {"include_usage": True}}),
        timeout=60,
    )
    assert reply.headers["content-type"].startswith("text/event-stream")
    *events, done, nothing = reply.text.split("\n\n")
    assert (done, nothing) == ("data: [DONE]", "")
    *chunks, last = [ChatCompletionChunk.model_validate_json(event.removeprefix("data: ")) for event in events]
    choices = [chunk.choices[0] for chunk in chunks]
    assert len(choices) > 4
    assert "".join(choice.delta.content or "" for choice in choices) == "Grüße, 世界!"
    assert [choice.delta.role for choice in choices] == ["assistant"] + [None] * (len(choices) - 1)
    assert [choice.finish_reason for choice in choices] == [None] * (len(choices) - 1) + ["stop"]
    assert (last.choices, last.usage.prompt_tokens, last.usage.completion_tokens) == ([], 4, 6)
    assert len({chunk.id for chunk in (*chunks, last)}) == 1


def test_the_model_gets_its_template_filled_and_only_the_options_that_were_set(api):
    parts = [{"type": "text", "text": "a {{ 1 }}"}, {"type": "text", "text": "<b>"}]
    got = sent(api, messages=[{"role": "developer", "content": "Be brief"}, *user(parts)])
    assert got["prompt"] == "system: Be brief\nuser: a {{ 1 }}\n<b>\n>"
    assert got["options"] == {"max_tokens": None}
    fields = {"temperature": 0.5, "top_p": 1, "seed": 7, "logit_bias": {"5": -100}, "frequency_penalty": 1}
    got = sent(api, **fields, stop="x", max_completion_tokens=9, user="u", n=None, extra_body={"top_k": 3})
    assert got["options"] == fields | {"stop": ["x"], "max_tokens": 9, "top_k": 3}


def test_a_reply_can_be_sent_back_as_the_client_returned_it(api):
    first = api.chat.completions.create(model="parrot", messages=user("SAY<one>SAID")).choices[0].message
    for message in (first, first.model_dump()):
        assert sent(api, messages=[message, *user("two")])["prompt"] == "assistant: one\nuser: two\n>"


@pytest.mark.parametrize(
    ("ours", "theirs", "refused"),
    [
        (
            ChatRequest,
            chat_params.CompletionCreateParamsStreaming,
            {"audio", "function_call", "functions", "moderation", "web_search_options"},
        ),
        (CompletionRequest, completion_create_params.CompletionCreateParamsStreaming, set()),
        (EmbeddingRequest, EmbeddingCreateParams, set()),
        (Message, ChatCompletionAssistantMessageParam, {"audio", "function_call"}),
    ],
)
def test_every_field_that_the_client_can_send_is_known_or_refused_on_purpose(ours, theirs, refused):
    assert theirs.__annotations__.keys() - set(ours.__struct_fields__) == refused


def test_an_earlier_refusal_is_what_the_assistant_said(api):
    whole = {"role": "assistant", "content": None, "refusal": "No."}
    part = {"role": "assistant", "content": [{"type": "refusal", "refusal": "Never."}]}
    assert sent(api, messages=[whole, part])["prompt"] == "assistant: No.\nassistant: Never.\n>"


def test_hints_change_nothing(api):
    def message(url, **hint):
        return user([{"type": "text", "text": "hi", **hint}, {"type": "image_url", "image_url": url, **hint}])

    url = {"url": "data:image/png;base64,AAAA"}
    hinted = message(url | {"detail": "high"}, prompt_cache_breakpoint={"mode": "explicit"})
    hints = {"prompt_cache_retention": "24h", "prediction": {"type": "content", "content": "a"}, "verbosity": "medium"}
    assert sent(api, messages=hinted, **hints) == sent(api, messages=message(url))


def test_a_top_p_of_zero_becomes_one_that_vllm_takes(api):
    assert sent(api, top_p=0)["options"]["top_p"] == 1e-6


def test_tokens_with_one_text_show_the_likeliest():
    position = [Candidate(-3, "\ufffd"), Candidate(-1, "\ufffd")]
    assert for_completion([position], 0)["top_logprobs"] == [{"\ufffd": -1}]


def test_a_model_that_lists_its_options_gets_no_others(api, refusal):
    assert sent(api, "picky", top_p=1, presence_penalty=0)["options"] == {
        "max_tokens": None,
        "add_special_tokens": False,
    }
    error = refusal(api.chat.completions.create, model="picky", messages=user("hi"), seed=1)
    assert error.param == "seed"
    assert "model 'picky' cannot honour 'seed'" in error.message


@pytest.mark.parametrize("stream", [False, True])
def test_each_choice_has_its_own_prompt_and_seed(api, stream):
    usage = {"stream_options": {"include_usage": True}} if stream else {}
    reply = api.completions.create(model="parrot", prompt=["a", "b c"], n=2, seed=5, stream=stream, **usage)
    chunks = list(reply) if stream else [reply]
    choices = [choice for chunk in chunks for choice in chunk.choices]
    reports = [json.loads("".join(it.text for it in choices if it.index == index)) for index in range(4)]
    assert [(it["prompt"], it["options"]["seed"]) for it in reports] == [("a", 5), ("a", 6), ("b c", 5), ("b c", 6)]
    assert [it.finish_reason for it in choices if it.finish_reason] == ["stop"] * 4
    assert chunks[-1].usage.prompt_tokens == 3


def test_a_completion_ends_after_16_tokens_and_can_echo(api):
    prompt = f"SAY<{'abc' * 20}>SAID"
    reply = Completion.model_validate_json(
        api.completions.with_raw_response.create(model="parrot", prompt=prompt, echo=True).content
    )
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (prompt + "abc" * 16, "length")
    chunks = api.completions.create(model="parrot", prompt=prompt, echo=True, max_tokens=2, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == prompt + "abcabc"


def test_logprobs(api):
    reply = api.chat.completions.create(model="parrot", messages=user("SAY<abcde>SAID"), logprobs=True, top_logprobs=1)
    first, second = reply.choices[0].logprobs.content
    assert (first.token, first.logprob, first.bytes, second.token) == ("abc", -2, [97, 98, 99], "de")
    assert [(it.token, it.logprob) for it in first.top_logprobs] == [("likelier", -1)]
    chunks = list(api.completions.create(model="parrot", prompt="SAY<abcde>SAID", logprobs=1, stream=True))
    second = chunks[1].choices[0].logprobs
    assert (second.tokens, second.token_logprobs, second.text_offset) == (["de"], [-2], [3])
    assert second.top_logprobs == [{"likelier": -1, "de": -2}]


def test_a_prompt_may_be_token_ids(api):
    one, two = (list(map(ord, f"SAY<{word}>SAID")) for word in ("one", "two"))
    assert api.completions.create(model="parrot", prompt=one * 50).choices[0].text == "one"
    reply = api.completions.create(model="parrot", prompt=[one, two], n=2, echo=True)
    assert [choice.text for choice in reply.choices] == ["SAY<one>SAIDone"] * 2 + ["SAY<two>SAIDtwo"] * 2


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt", ["a SAY<bcdef>SAID", list(b"a SAY<bcdef>SAID")])
def test_echo_with_logprobs_scores_the_prompt_too(api, prompt, stream):
    reply = api.completions.create(model="parrot", prompt=prompt, echo=True, logprobs=1, stream=stream)
    choices = [chunk.choices[0] for chunk in (reply if stream else [reply])]

    def column(name):
        return [item for choice in choices for item in getattr(choice.logprobs, name)]

    assert "".join(choice.text for choice in choices) == "a SAY<bcdef>SAIDbcdef"
    assert column("tokens") == ["<s>", "a", " SAY<bcdef>SAID", "bcd", "ef"]
    assert column("token_logprobs") == [None, -1, -2, -2, -2]
    assert column("top_logprobs")[:2] == [None, {"a": -1}]
    assert column("text_offset") == [0, 0, 1, 16, 19]


def test_no_tokens_with_echo_is_the_prompt_alone(api):
    reply = api.completions.create(model="parrot", prompt="SAY<abc>SAID", echo=True, logprobs=0, max_tokens=0)
    (choice,) = reply.choices
    assert (choice.text, choice.finish_reason, reply.usage.completion_tokens) == ("SAY<abc>SAID", "length", 0)
    assert choice.logprobs.tokens == ["<s>", "SAY<abc>SAID"]


def test_offsets_follow_a_prompt_whose_tokens_do_not_spell_it():
    tokens = ["<s>", " Hi", " ", "\ufffd", "\ufffd", " you"]
    assert for_prompt([[Candidate(-1, token)] for token in tokens], "Hi 世 you")["text_offset"] == [0, 0, 2, 3, 3, 4]


def test_response_format_becomes_a_constraint(api):
    schema = {"type": "object", "properties": {"a": {"const": None}}}
    wanted = {"type": "json_schema", "json_schema": {"name": "n", "schema": schema, "strict": True}}
    assert sent(api, response_format=wanted)["options"]["structured_outputs"] == {"json": schema}
    assert sent(api, response_format={"type": "json_object"})["options"]["structured_outputs"] == {"json_object": True}
    shapeless = {"type": "json_schema", "json_schema": {"name": "n"}}
    assert sent(api, response_format=shapeless)["options"]["structured_outputs"] == {"json_object": True}
    assert "structured_outputs" not in sent(api, response_format={"type": "text"})["options"]


def test_images_come_only_as_data(api, refusal, openai_server):
    got = sent(api, messages=user([{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]))
    assert (got["images"], got["prompt"]) == (["AAAA"], "user: [{'type': 'image'}]\n>")
    remote = user([{"type": "image_url", "image_url": {"url": f"http://{openai_server.http}/v2"}}])
    error = refusal(api.chat.completions.create, model="parrot", messages=remote)
    assert error.param == "messages[0].content[0].image_url.url"


@pytest.mark.parametrize("stream", [False, True])
def test_a_model_with_no_options_still_has_n_stop_and_streams(api, stream):
    reply = api.completions.create(model="shout", prompt="one two three", n=2, stop=["O TH", "X"], stream=stream)
    chunks = list(reply) if stream else [reply]
    assert [(it.text, it.finish_reason) for chunk in chunks for it in chunk.choices] == [("ONE TW", "stop")] * 2
    assert chunks[-1].usage is None


def test_a_stop_string_cancels_a_model_that_cannot_stop_itself(api, tmp_path):
    reply = api.chat.completions.create(model="picky", messages=user(f"SAY<one, two>SAID HANG {tmp_path}"), stop="e, t")
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("on", "stop")
    wait_for(lambda: list(tmp_path.glob("*.cancelled")))


def test_an_option_goes_to_the_input_of_its_name(api, refusal):
    assert api.completions.create(model="counted", prompt="a b c", max_tokens=2).choices[0].text == "A B"
    assert api.completions.create(model="counted", prompt="a " * 20).choices[0].text.split() == ["A"] * 16
    assert "INT8" in refusal(api.completions.create, model="counted", prompt="a", max_tokens=300).message


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"temprature": 1}, "temprature", "did you mean 'temperature'"),
        ({"temperature": 3}, "temperature", "<= 2"),
        ({"temperature": "1"}, "temperature", "got `str`"),
        ({"n": 129}, "n", "<= 128"),
        ({"seed": 2**63}, "seed", "not valid"),
        ({"stop": [""]}, "stop[0]", "length"),
        ({"logit_bias": {"word": 1}}, "logit_bias", "not valid"),
        ({"messages": []}, "messages", "length"),
        ({"messages": None}, "messages", "required"),
        ({"messages": [{"role": "user"}]}, "messages[0].content", "required"),
        ({"messages": [{"role": "robot", "content": ""}]}, "messages[0].role", "robot"),
        ({"messages": user([{"type": "input_audio"}])}, "messages[0].content[0].type", "input_audio"),
        ({"audio": {"voice": "alloy"}}, "audio", "not supported"),
        ({"store": True}, "store", "stores no"),
        ({"top_logprobs": 2}, "top_logprobs", "needs 'logprobs'"),
        ({"stream_options": {"include_usage": True}}, "stream_options", "needs 'stream'"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens", "disagree"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "json_schema"),
        ({"reasoning_effort": "low"}, "reasoning_effort", "has no place"),
        ({"chat_template_kwargs": {"think": False}}, "chat_template_kwargs.think", "has no place for"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs", "may not set"),
        ({"model": "shout"}, "model", "no chat template"),
        ({"model": "embed"}, "model", "does not generate text"),
        ({"model": "hermes", "messages": user("no")}, "messages", "roles must alternate"),
        ({"model": "counted"}, "messages", "unsafe"),
    ],
)
def test_a_chat_that_cannot_be_honoured_is_refused(api, refusal, fields, param, words):
    error = refusal(api.chat.completions.create, model="parrot", messages=user("hi"), extra_body=fields)
    assert error.param == param
    assert words in error.body["message"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"temperature": 0}, "temperature"),
        ({"max_tokens": 5}, "max_tokens"),
        ({"logprobs": 0}, "logprobs"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"stream": True, "stream_options": {"include_usage": True}}, "stream_options.include_usage"),
        ({"suffix": "end"}, "suffix"),
        ({"best_of": 2}, "best_of"),
        ({"echo": True, "logprobs": 1}, "echo"),
        ({"prompt": [1, 2]}, "prompt"),
        ({"prompt": ["a", 2]}, "prompt"),
        ({"prompt": [[1], []]}, "prompt[1]"),
        ({"prompt": [-1]}, "prompt[0]"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"prompt": ["a", "b"], "n": 65}, "n"),
    ],
)
def test_a_completion_that_cannot_be_honoured_is_refused(api, refusal, fields, param):
    assert refusal(api.completions.create, model="shout", prompt="hi", extra_body=fields).param == param


@pytest.mark.parametrize("body", [b"", b"[]", b"{", b'{"model": "\xff"}', b'{"model": "\\ud800"}', b"[" * 100_000])
def test_a_body_that_is_no_request_is_refused(openai_server, body):
    reply = httpx.post(f"http://{openai_server.http}/v1/completions", content=body, timeout=60)
    assert (reply.status_code, reply.json()["error"]["type"]) == (400, "invalid_request_error")


@pytest.mark.parametrize("n", [1, 3])
def test_a_models_errors_keep_their_status_until_a_stream_has_begun(api, refusal, n):
    error = refusal(api.completions.create, model="parrot", prompt="REFUSE", stream=True, n=n)
    assert error.code == "context_length_exceeded"
    with pytest.raises(openai.InternalServerError, match="out of memory"):
        api.completions.create(model="parrot", prompt="CRASH", n=n)
    chunks = api.completions.create(model="parrot", prompt="SAY<abc>SAID CRASH", stream=True, n=n)
    assert next(chunks).choices[0].text == "abc"
    with pytest.raises(openai.APIError, match="out of memory"):
        list(chunks)


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_cancels_every_choice(openai_server, tmp_path, stream):
    body = json.dumps({"model": "parrot", "prompt": f"SAY<abc>SAID HANG {tmp_path}", "n": 2, "stream": stream})
    host, port = openai_server.http.split(":")
    with socket.create_connection((host, port)) as connection:
        head = f"POST /v1/completions HTTP/1.1\r\nHost: {host}\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        wait_for(lambda: len(list(tmp_path.glob("*.running"))) == 2)
    wait_for(lambda: len(list(tmp_path.glob("*.cancelled"))) == 2)


def test_many_listings_at_once_do_not_starve_the_engine_of_threads(api):
    with ThreadPoolExecutor(40) as pool:
        assert {len(page.data) for page in pool.map(lambda _: api.models.list(), range(80))} == {9}


def test_the_routes_are_behind_the_servers_keys(tmp_path):
    key = "a-key-that-is-long-enough-0123456789"
    (tmp_path / "models").mkdir()
    (tmp_path / "keys").write_text(f"inference {key}\n")
    with (
        ServerProcess(tmp_path / "models", f"--api-key-file={tmp_path / 'keys'}") as server,
        openai.OpenAI(base_url=f"http://{server.http}/v1", api_key="wrong", max_retries=0) as api,
    ):
        for call in (api.models.list, lambda: api.embeddings.create(model="m", input="a")):
            with pytest.raises(openai.AuthenticationError) as caught:
                call()
            assert caught.value.type == "authentication_error"
        assert api.with_options(api_key=key).models.list().data == []


def test_an_unknown_route_is_an_error_in_the_same_shape(api):
    with pytest.raises(openai.NotFoundError) as caught:
        api.responses.create(model="parrot", input="hi")
    assert caught.value.type == "invalid_request_error"
