"""Decides how a request's tool calls are made, and later recognised."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from despina import Error
from despina.plugins.errors import quote, suggest
from despina_openai.calls import FORMATS, REQUIRED, ContentParser, NamedCallParser, ToolCallParser
from despina_openai.errors import Refusal
from despina_openai.sampling import SamplingOptions, constraint
from despina_openai.schema import AllowedChoice, ChatRequest, ChosenTool, Function, Object
from despina_openai.target import Target
from despina_openai.template import Template

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


def arrange(
    request: ChatRequest, target: Target, template: Template, options: SamplingOptions
) -> Callable[[], ContentParser]:
    """Constrain the model's output as the request needs, and return what makes a parser for each choice."""
    functions = {tool.function.name: tool.function for tool in request.tools or ()}
    if len(functions) < len(request.tools or ()):
        raise Refusal("two tools have the same name", "tools")
    choice, shape = request.tool_choice, constraint(request.response_format)
    if isinstance(choice, ChosenTool):
        function = _chosen(choice.function.name, functions)
        options.demand("structured_outputs", {"json": _parameters(function)}, "tool_choice")
        return functools.partial(NamedCallParser, function.name)
    if isinstance(choice, AllowedChoice):
        functions = {tool.function.name: _chosen(tool.function.name, functions) for tool in choice.allowed_tools.tools}
        choice = choice.allowed_tools.mode
    most = None if request.parallel_tool_calls else 1
    if choice == "required":
        if not functions:
            raise Refusal("'tool_choice' is 'required', but there are no tools", "tool_choice")
        options.demand("structured_outputs", {"json": _calls(list(functions.values()), most)}, "tool_choice")
        return functools.partial(ToolCallParser, REQUIRED, functions, most)
    if choice == "none" or not functions:
        if shape is not None:
            options.demand("structured_outputs", shape, "response_format")
        return ContentParser
    if shape is not None:
        raise Refusal("'response_format' would leave the model no way to call a tool; send one or the other", "tools")
    style = _format(target, template)
    if any(function.strict for function in functions.values()):
        if style != "hermes":
            raise Refusal(f"model '{target.name}' honours 'strict' only if 'tool_choice' forces a call", "tools")
        options.demand("structured_outputs", {"structural_tag": _hermes_tags(list(functions.values()))}, "tools")
    if style != "llama":
        options.hint("skip_special_tokens", False)  # The marker may be one.
    return functools.partial(ToolCallParser, FORMATS[style], functions, most)


def _chosen(name: str, functions: dict[str, Function]) -> Function:
    if name not in functions:
        raise Refusal(f"'tool_choice' names {quote(name)}, which is no tool{suggest(name, functions)}", "tool_choice")
    return functions[name]


def _format(target: Target, template: Template) -> str:
    advice = "; force a call with 'tool_choice'"
    if "tools" not in template.variables:
        raise Refusal(f"the chat template of model '{target.name}' does not show tools to the model{advice}", "tools")
    if (chosen := target.parameters.get("tool_call_format")) is not None:
        if chosen not in FORMATS:
            known = ", ".join(FORMATS)
            raise Error(f"parameter 'tool_call_format' of model '{target.name}' is {quote(chosen)}, not one of {known}")
        return chosen
    source = template.source
    # Some models put XML between the same tags.
    if "<tool_call>" in source and "<function=" not in source and "<arg_key>" not in source:
        return "hermes"
    if "[TOOL_CALLS]" in source and "[ARGS]" not in source:
        return "mistral"
    if "<|start_header_id|>" in source:
        return "llama"
    raise Refusal(
        f"model '{target.name}' writes tool calls in an unknown format{advice}, or set parameter 'tool_call_format'",
        "tools",
    )


def _parameters(function: Function) -> Object:
    return function.parameters or _NO_PARAMETERS


def _calls(functions: Sequence[Function], most: int | None) -> Object:
    """The schema of a list of calls. Each function's own is moved under `$defs`, and its references with it."""
    definitions: Object = {}
    calls = []
    for number, function in enumerate(functions):
        schema = dict(_moved(_parameters(function), f"f{number}"))
        for section in ("$defs", "definitions"):
            if isinstance(inner := schema.pop(section, None), dict):
                definitions |= {f"f{number}_{name}": definition for name, definition in inner.items()}
        definitions[f"f{number}"] = schema
        fields = {"name": {"const": function.name}, "arguments": {"$ref": f"#/$defs/f{number}"}}
        calls.append({"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False})
    limit = {} if most is None else {"maxItems": most}
    return {"type": "array", "items": {"anyOf": calls}, "minItems": 1, **limit, "$defs": definitions}


def _moved(node: Any, home: str) -> Any:
    if isinstance(node, list):
        return [_moved(item, home) for item in node]
    if not isinstance(node, dict):
        return node
    moved = {key: _moved(value, home) for key, value in node.items()}
    if isinstance(reference := node.get("$ref"), str) and reference.startswith("#"):
        name = reference.removeprefix("#/$defs/").removeprefix("#/definitions/")
        moved["$ref"] = f"#/$defs/{home}" + (reference[1:] if name == reference else f"_{name}")
    return moved


def _hermes_tags(functions: Sequence[Function]) -> str:
    """Leaves the text free until the model opens a call, and holds it to the function's schema from there."""
    structures = [
        {
            "begin": f'<tool_call>\n{{"name": "{function.name}", "arguments": ',
            "schema": _parameters(function),
            "end": "}\n</tool_call>",
        }
        for function in functions
    ]
    return msgspec.json.encode({"structures": structures, "triggers": ["<tool_call>"]}).decode()
