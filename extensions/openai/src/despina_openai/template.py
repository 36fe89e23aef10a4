"""Turns messages into a prompt with the model's chat template, in the dialect of Hugging Face's transformers."""

import datetime
import functools
import json
import re
from typing import Any, NoReturn

import jinja2
import jinja2.nodes
import jinja2.sandbox
import msgspec

from despina import Error
from despina_openai.errors import Refusal
from despina_openai.schema import ChatRequest, ImagePart, Message, Object, RefusalPart, TextPart, ToolCall
from despina_openai.target import Target

# A tag that marks an assistant's text for training, and renders as its content.
_GENERATION = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")
_DATA_URL = re.compile(r"data:image/[\w.+-]+;base64,")


class Template:
    """A model's chat template, with which `Chat` renders one request. It refuses fields that it would drop."""

    def __init__(self, target: Target, with_tools: bool) -> None:
        self._target = target
        properties = target.properties
        own = (with_tools and properties.get("tool_chat_template")) or properties.get("chat_template")
        self.source: str = target.parameters.get("chat_template") or own or ""
        if not self.source:
            raise Refusal(
                f"model '{target.name}' has no chat template; "
                "use /v1/completions, or give its config the parameter 'chat_template'",
                "model",
            )
        self._wants_parts = self.source is own and properties.get("chat_content_format") == "openai"
        try:
            self._template, self.variables = _compile(self.source)
        except jinja2.TemplateSyntaxError as error:
            message = f"line {error.lineno} of the chat template of model '{target.name}' is not valid: {error}"
            raise Error(message) from None

    def render(self, request: ChatRequest) -> tuple[str, list[str]]:
        """The prompt, and its images in base64."""
        images: list[str] = []
        messages = [self._message(f"messages[{at}]", message, images) for at, message in enumerate(request.messages)]
        tools = msgspec.to_builtins(request.tools) if request.tools and request.tool_choice != "none" else None
        variables = {"messages": messages, "tools": tools, "documents": None, "add_generation_prompt": True}
        variables |= self._target.properties.get("special_tokens", {})
        extras = dict(request.chat_template_kwargs or {})
        if taken := extras.keys() & variables.keys():
            raise Refusal(f"'chat_template_kwargs' may not set '{min(taken)}'", "chat_template_kwargs")
        for name in extras:
            self._need(name in self.variables, f"chat_template_kwargs.{name:.80}")
        if request.reasoning_effort is not None:
            self._need("reasoning_effort" in self.variables, "reasoning_effort")
            extras["reasoning_effort"] = request.reasoning_effort
        try:
            prompt = self._template.render(extras | variables)
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, OverflowError, RecursionError) as error:
            message = f"the chat template of model '{self._target.name}' refused the messages: {error!s:.300}"
            raise Refusal(message, "messages") from None
        # A model whose tokenizer always adds this token would otherwise read it twice.
        return prompt.removeprefix(self._target.properties.get("added_bos_token", "")), images

    def _need(self, condition: bool, field: str) -> None:
        if not condition:
            raise Refusal(f"the chat template of model '{self._target.name}' has no place for '{field}'", field)

    def _message(self, field: str, message: Message, images: list[str]) -> Object:
        if message.content is None and message.refusal is None and not message.tool_calls:
            raise Refusal(f"field '{field}.content' is required", f"{field}.content")
        if message.role == "tool" and message.tool_call_id is None:
            raise Refusal(f"field '{field}.tool_call_id' is required", f"{field}.tool_call_id")
        role = "system" if message.role == "developer" and "developer" not in self.source else message.role
        plain: Object = {"role": role, "content": self._content(f"{field}.content", message, images)}
        for name in ("name", "tool_call_id", "reasoning_content"):
            if (value := getattr(message, name)) is not None:
                plain[name] = value
        if message.tool_calls:
            field += ".tool_calls"
            self._need("tool_calls" in self.source, field)
            plain["tool_calls"] = [_call(f"{field}[{at}]", call) for at, call in enumerate(message.tool_calls)]
        return plain

    def _content(self, field: str, message: Message, images: list[str]) -> str | list[Object]:
        content = message.content or message.refusal or ""
        given = [TextPart(text=content)] if isinstance(content, str) else content
        parts = [TextPart(text=part.refusal) if isinstance(part, RefusalPart) else part for part in given]
        texts = [part.text for part in parts if isinstance(part, TextPart)]
        if len(texts) == len(parts) and not self._wants_parts:
            return "\n".join(texts)
        images += [self._image(f"{field}[{at}]", part) for at, part in enumerate(parts) if isinstance(part, ImagePart)]
        return [{"type": "text", "text": it.text} if isinstance(it, TextPart) else {"type": "image"} for it in parts]

    def _image(self, field: str, part: ImagePart) -> str:
        if "image" not in self._target.inputs or not self._target.properties.get("multimodal", True):
            raise Refusal(f"model '{self._target.name}' takes no images", field)
        if not (start := _DATA_URL.match(part.image_url.url)):
            message = "the server fetches nothing, so an image must be a URL like data:image/png;base64,..."
            raise Refusal(message, f"{field}.image_url.url")
        return part.image_url.url[start.end() :]


def _call(field: str, call: ToolCall) -> Object:
    """Templates expect the arguments as an object, where OpenAI has JSON text."""
    try:
        arguments = msgspec.json.decode(call.function.arguments or "{}", type=Object)
    except (msgspec.MsgspecError, RecursionError) as error:
        field += ".function.arguments"
        raise Refusal(f"field '{field}' must hold a JSON object: {error}", field) from None
    return {"id": call.id, "type": "function", "function": {"name": call.function.name, "arguments": arguments}}


@functools.lru_cache(maxsize=64)
def _compile(source: str) -> tuple[jinja2.Template, frozenset[str]]:
    # A template comes with a downloaded model, so it is not trusted with the server's objects.
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_raise, strftime_now=lambda form: datetime.datetime.now().strftime(form))
    tree = environment.parse(_GENERATION.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true"), source))
    names = frozenset(node.name for node in tree.find_all(jinja2.nodes.Name))
    return environment.from_string(tree), names


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own would escape HTML and sort keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
