"""Tool calls: through the server, and the readers alone on text that is cut anywhere."""

import itertools
import json

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from despina_openai.calls import FORMATS, REQUIRED, ToolCallParser
from despina_openai.markers import Scanner

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Is it <hot>?", "parameters": CITY}},
    {"type": "function", "function": {"name": "time"}},
]
WEATHER = '{"name": "weather", "arguments": {"city": "Köln </tool_call>"}}'
TIME = '{"name": "time", "arguments": {}}'
CALLED = [("weather", {"city": "Köln </tool_call>"}), ("time", {})]


def ask(api, model, text, stream=False, **fields):
    fields = {"model": model, "messages": [{"role": "user", "content": text}], "tools": TOOLS, **fields}
    if not stream:
        return api.chat.completions.create(**fields).choices[0]
    state = api.chat.completions.stream(**fields)
    with state as events:
        return events.until_done().current_completion_snapshot.choices[0]


def called(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("model", "choice", "said", "content"),
    [
        ("hermes", "auto", f"Wait.<tool_call>\n{WEATHER}\n</tool_call>\n<tool_call>{TIME}</tool_call>", "Wait."),
        ("mistral", "auto", f"[TOOL_CALLS] [{WEATHER}, {TIME}]", None),
        ("parrot", "required", f"[{WEATHER}, {TIME}]", None),
    ],
)
def test_calls_are_recognised(api, model, choice, said, content, stream):
    reply = ask(api, model, f"SAY<{said}>SAID", stream, tool_choice=choice)
    assert (called(reply), reply.message.content, reply.finish_reason) == (CALLED, content, "tool_calls")
    assert len({call.id for call in reply.message.tool_calls}) == 2
    assert called(ask(api, model, f"SAY<{said}>SAID", tool_choice=choice, parallel_tool_calls=False)) == CALLED[:1]


@pytest.mark.parametrize("stream", [False, True])
def test_a_named_tool_is_held_to_its_schema(api, stream):
    reply = ask(api, "parrot", "hi", stream, tool_choice={"type": "function", "function": {"name": "weather"}})
    ((name, report),) = called(reply)
    assert (name, report["options"]["structured_outputs"]) == ("weather", {"json": CITY})


def allowed(mode, name):
    tools = [{"type": "function", "function": {"name": name}}]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


def test_only_allowed_tools_are_called(api):
    reply = ask(api, "parrot", "hi", tool_choice=allowed("required", "weather"))
    schema = json.loads(reply.message.content)["options"]["structured_outputs"]["json"]
    valid = jsonschema.Draft202012Validator(schema).is_valid
    assert valid([json.loads(WEATHER)])
    assert not valid([json.loads(TIME)])
    said = f"SAY<<tool_call>{TIME}</tool_call>>SAID"
    assert called(ask(api, "hermes", said, tool_choice=allowed("auto", "time"))) == CALLED[1:]
    assert called(ask(api, "hermes", said, tool_choice=allowed("auto", "weather"))) == []


def test_the_template_sees_tools_calls_and_results(api):
    first = ask(api, "hermes", f"SAY<<tool_call>{WEATHER}</tool_call>>SAID").message
    messages = [first, {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "warm"}]
    second = ask(api, "mistral", "", messages=messages, extra_body={"chat_template_kwargs": {"mood": "calm"}})
    assert json.loads(second.message.content)["prompt"] == (
        f"Use <tool_call> for {json.dumps(TOOLS)}\nassistant: weather(Köln </tool_call>)|\ntool: warm|\ncalm"
    )
    assert json.loads(ask(api, "hermes", "hi", tool_choice="none").message.content)["prompt"] == "user: hi|\n"


def test_required_keeps_each_tools_references_apart(api):
    def tool(name, kind):
        fields = {"value": {"$ref": "#/$defs/Value"}, "next": {"$ref": "#"}}
        schema = {"type": "object", "properties": fields, "$defs": {"Value": {"type": kind}}}
        return {"type": "function", "function": {"name": name, "parameters": schema}}

    reply = ask(api, "parrot", "hi", tools=[tool("a", "string"), tool("b", "integer")], tool_choice="required")
    schema = json.loads(reply.message.content)["options"]["structured_outputs"]["json"]
    valid = jsonschema.Draft202012Validator(schema).is_valid
    assert valid([{"name": "a", "arguments": {"value": "x"}}, {"name": "b", "arguments": {"next": {"value": 1}}}])
    assert not valid([{"name": "b", "arguments": {"next": {"value": "x"}}}])
    assert not valid([{"name": "c", "arguments": {}}])
    assert not valid([])


STRICT = [{"type": "function", "function": {"name": "weather", "parameters": CITY, "strict": True}}]
HISTORY = [{"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "time", "arguments": "[1"}}]}]


@pytest.mark.parametrize(
    ("model", "fields", "words"),
    [
        ("parrot", {}, "does not show tools"),
        ("picky", {"tool_choice": "required"}, "cannot honour 'tool_choice'"),
        ("hermes", {"tool_choice": "required", "tools": []}, "there are no tools"),
        ("hermes", {"tool_choice": {"type": "function", "function": {"name": "wether"}}}, "did you mean 'weather'"),
        ("hermes", {"tool_choice": allowed("auto", "tme")}, "did you mean 'time'"),
        ("hermes", {"tools": TOOLS * 2}, "same name"),
        ("hermes", {"response_format": {"type": "json_object"}}, "no way to call a tool"),
        ("mistral", {"tools": STRICT}, "'strict'"),
        ("parrot", {"tools": [], "messages": HISTORY}, "no place for 'messages[0].tool_calls'"),
        ("hermes", {"messages": HISTORY}, "must hold a JSON object"),
    ],
)
def test_what_cannot_be_honoured_is_refused(api, refusal, model, fields, words):
    assert words in refusal(ask, api=api, model=model, text="hi", **fields).body["message"]


def pieces(text, cuts):
    edges = [0, *sorted(cut % (len(text) + 1) for cut in cuts), len(text)]
    return [text[start:end] for start, end in itertools.pairwise(edges)]


@pytest.mark.parametrize(
    ("style", "text", "content", "calls"),
    [
        ("hermes", "a < b <tool", None, []),
        ("hermes", f"<tool_call>{WEATHER}</tool_call> Done.", "Done.", CALLED[:1]),
        ("hermes", f'<tool_call>{TIME}</tool_call><tool_call>{{"name": "wea', '{"name": "wea', CALLED[1:]),
        ("hermes", '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>', None, []),
        ("hermes", '<tool_call>{"name": "time", "arguments": 5}</tool_call>', None, []),
        ("hermes", "<tool_call>[1]</tool_call>", None, []),
        ("llama", f'<|python_tag|>{WEATHER}; {{"name": "time", "parameters": "{{}}"}}', "", CALLED),
        ("llama", '{"answer": 42}', None, []),
        ("llama", f"Write {TIME} to call it", None, []),
        ("required", f"[ {WEATHER},\n{TIME} ]", "", CALLED),
    ],
)
@given(cuts=st.lists(st.integers(0, 200), max_size=12))
def test_a_reader_loses_nothing_wherever_the_text_is_cut(style, text, content, calls, cuts):
    reader = ToolCallParser(FORMATS.get(style, REQUIRED), {"weather", "time"}, None)
    deltas = [*(reader.feed(piece, False) for piece in pieces(text, cuts)), reader.feed("", True)]
    assert "".join(delta.get("content", "") for delta in deltas) == (text if content is None else content)
    functions = [call["function"] for delta in deltas for call in delta.get("tool_calls", ())]
    assert [(it["name"], json.loads(it["arguments"])) for it in functions] == calls


@given(st.text("ab", max_size=12), st.lists(st.text("ab", min_size=1, max_size=4), max_size=3), st.lists(st.integers()))
def test_a_scanner_stops_at_the_first_marker_to_be_complete(text, markers, cuts):
    scanner = Scanner(markers)
    passed = "".join(map(scanner.feed, pieces(text, cuts)))
    assert passed + scanner.held == text
    ends = [end for end in range(len(text) + 1) if text[:end].endswith(tuple(markers))]
    assert scanner.found == bool(ends)
    if ends:
        assert len(passed) == ends[0] - max(len(marker) for marker in markers if text[: ends[0]].endswith(marker))


def test_null_means_absent_inside_a_message(api):
    call = {"id": "1", "type": None, "function": {"name": "time", "arguments": "{}"}}
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA==", "detail": None}}
    messages = [{"role": "assistant", "tool_calls": [call]}, {"role": "user", "content": [image]}]
    assert "assistant: time()|" in json.loads(ask(api, "hermes", "", messages=messages).message.content)["prompt"]
