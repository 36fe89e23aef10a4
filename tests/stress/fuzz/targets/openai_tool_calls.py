"""A language model's text, as the chat route separates its tool calls. How it is cut into pieces must not matter."""

import json

from stress.fuzz.mutations import change_tokens

from despina_openai.calls import FORMATS, REQUIRED, ToolCallParser

STYLES = [*FORMATS.values(), REQUIRED]
CALL = '{"name": "f", "arguments": {"a": [1, "é"]}}'
TOKENS = [b"<tool_call>", b"[TOOL_CALLS]", b"<|python_tag|>", b"NaN", b"1e999", b'"\\ud800"', b"[" * 1100, b"null"]


def seeds():
    yield f"\0Let me see.<tool_call>\n{CALL}\n</tool_call><tool_call>{CALL}</tool_call> Done.".encode()
    yield f"\1[TOOL_CALLS] [{CALL}, {CALL}]".encode()
    yield b'\2 <|python_tag|>{"name": "f", "parameters": "{\\"a\\": 1}"}; ' + CALL.encode()
    yield f"\3[{CALL}]".encode()


def mutate(data, chance):
    return data[:1] + (change_tokens(data[1:], chance, TOKENS) or b"")


def read(style, text, size):
    parser, content, calls = ToolCallParser(style, {"f"}, None), "", []
    for start in range(0, len(text) + 1, size):
        delta = parser.feed(text[start : start + size], last=start + size > len(text))
        content += delta.get("content", "")
        calls += [call["function"] for call in delta.get("tool_calls", ())]
    return content, calls


def check(data):
    style, text = STYLES[sum(data[:1]) % len(STYLES)], data[1:].decode(errors="replace")
    content, calls = read(style, text, 1 << 20)
    assert read(style, text, 1 + len(data) % 7) == (content, calls)
    if not calls:
        assert content == text
        return "refused"
    for call in calls:
        assert call["name"] == "f" and isinstance(json.loads(call["arguments"]), dict)
    return "accepted"
