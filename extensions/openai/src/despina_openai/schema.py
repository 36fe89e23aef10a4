"""Request bodies. A field that is not listed here is refused, and null means the same as absent."""

import codecs
import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from despina.plugins.errors import quote, suggest
from despina_openai.errors import Refusal

MAX_CHOICES = 128
MAX_EMBEDDINGS = 2048
MAX_DOCUMENTS = 10_000

Text = Annotated[str, Meta(min_length=1)]
Prompt = Annotated[str, Meta(max_length=10_000)]
Count = Annotated[int, Meta(ge=1, lt=2**31)]
Token = Annotated[int, Meta(ge=0, lt=2**31)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Alternatives = Annotated[int, Meta(ge=0, le=20)]
Object = dict[str, Any]


class Strict(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    pass


class TextPart(Strict, tag="text"):
    text: str
    prompt_cache_breakpoint: Object | None = None


class RefusalPart(Strict, tag="refusal"):
    refusal: str


class ImageUrl(Strict):
    url: str
    detail: Literal["auto", "low", "high", "original"] | None = None  # The model's processor sets the resolution.


class ImagePart(Strict, tag="image_url"):
    image_url: ImageUrl
    prompt_cache_breakpoint: Object | None = None


class CalledFunction(Strict):
    name: str
    arguments: str
    parsed_arguments: Any = None  # The official client adds its own parsing to the messages that it returns.


class ToolCall(Strict):
    id: str
    function: CalledFunction
    type: Literal["function"] | None = None
    index: int | None = None


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart | RefusalPart | ImagePart] | None = None
    refusal: str | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    annotations: Annotated[list[Any], Meta(max_length=0)] | None = None
    parsed: Any = None


class Function(Strict):
    name: Annotated[str, Meta(pattern=r"^[\w.-]{1,128}\Z")]
    description: str | None = None
    parameters: Object | None = None
    strict: bool | None = None


class Tool(Strict):
    type: Literal["function"]
    function: Function


class ChosenFunction(Strict):
    name: str


class ChosenTool(Strict, tag="function"):
    function: ChosenFunction


class AllowedTools(Strict):
    mode: Literal["auto", "required"]
    tools: list[Tool]


class AllowedChoice(Strict, tag="allowed_tools"):
    allowed_tools: AllowedTools


class JsonSchema(Strict):
    schema: Object | None = None
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StreamOptions(Strict):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None


class Sampling(Strict, kw_only=True):
    """The fields that go to the model under their own names."""

    max_tokens: Count | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    stop: Text | Annotated[list[Text], Meta(max_length=64)] | None = None
    logit_bias: dict[Annotated[str, Meta(pattern=r"^[0-9]{1,9}\Z")], Annotated[float, Meta(ge=-100, le=100)]] | None = (
        None
    )
    # vLLM's additions.
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(gt=0)] | None = None
    min_tokens: Token | None = None
    ignore_eos: bool | None = None
    stop_token_ids: list[Token] | None = None


class Generation(Sampling, kw_only=True):
    model: Text
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    user: str | None = None


class ChatRequest(Generation, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives | None = None
    tools: Annotated[list[Tool], Meta(max_length=128)] | None = None
    tool_choice: Literal["none", "auto", "required"] | ChosenTool | AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: Object | None = None
    # Labels, hints that concern only speed, and settings of which the only possible value is the one in force.
    metadata: dict[str, str] | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    prompt_cache_options: Object | None = None
    prediction: Object | None = None
    verbosity: Literal["medium"] = "medium"
    store: bool = False
    service_tier: Literal["auto", "default"] = "auto"
    modalities: list[Literal["text"]] | None = None


class CompletionRequest(Generation, kw_only=True):
    prompt: str | Annotated[list[str | Token | Annotated[list[Token], Meta(min_length=1)]], Meta(min_length=1)]
    max_tokens: Token | None = None  # With `echo`, 0 asks for the prompt alone.
    logprobs: Alternatives | None = None
    echo: bool = False
    best_of: Count | None = None
    suffix: str = ""


class EmbeddingRequest(Strict):
    model: Text
    input: Text | Annotated[list[Text | Token | Annotated[list[Token], Meta(min_length=1)]], Meta(min_length=1)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None
    user: str | None = None
    # Additions, which OpenAI's clients send through `extra_body`.
    prompt: Prompt | None = None
    prompt_name: Prompt | None = None
    input_type: Literal["query", "search_query", "document", "search_document", "passage"] | None = None
    truncate: bool | None = None


class RerankRequest(Strict):
    query: Text
    documents: Annotated[list[str | Object], Meta(max_length=MAX_DOCUMENTS)]
    model: Text | None = None
    top_n: Count | None = None
    return_documents: bool = False
    rank_fields: Annotated[list[str], Meta(min_length=1, max_length=32)] = msgspec.field(
        default_factory=lambda: ["text"]
    )
    max_tokens_per_doc: Count | None = None
    truncation: bool | None = None
    raw_scores: bool = False
    # A hint that concerns only speed, and a setting whose only possible value is the one in force.
    priority: int | None = None
    max_chunks_per_doc: Literal[1] = 1


class TranscriptionRequest(Strict):
    file: Annotated[bytes, Meta(min_length=1)]
    model: Text
    language: Annotated[str, Meta(max_length=64)] | None = None
    prompt: Prompt | None = None
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: Annotated[float, Meta(ge=0, le=1)] | None = None
    timestamp_granularities: list[Literal["word", "segment"]] | None = None
    stream: bool = False
    chunking_strategy: Literal["auto"] = "auto"


T = TypeVar("T", bound=Strict)


def parse(data: bytes, kind: type[T]) -> T:
    try:
        fields = msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8))
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
        raise Refusal(f"the request's body is not valid JSON: {error}", None) from None
    if not isinstance(fields, dict):
        raise Refusal("the request's body must be a JSON object", None)
    return convert(_present(fields), kind)


def convert(fields: Object, kind: type[T], *, from_text: bool = False) -> T:
    """With `from_text`, numbers and switches may be written as text, as they are in a form."""
    for name in fields:
        if name not in kind.__struct_fields__:
            raise Refusal(f"field {quote(name)} is not supported{suggest(name, kind.__struct_fields__)}", name[:80])
    if isinstance(messages := fields.get("messages"), list):
        fields["messages"] = [_present(message) if isinstance(message, dict) else message for message in messages]
    try:
        return msgspec.convert(fields, kind, strict=not from_text)
    except msgspec.ValidationError as error:
        raise _refusal(str(error)) from None


def _present(fields: Object) -> Object:
    return {name: value for name, value in fields.items() if value is not None}


def _refusal(complaint: str) -> Refusal:
    if place := re.search(r" - at (?:`key` in )?`\$\.([^`]*)`\Z", complaint):
        return Refusal(f"field '{place[1]}' is not valid: {complaint[: place.start()]:.200}", place[1])
    missing = re.search(r"required field `(\w+)`", complaint)
    return Refusal(f"field '{missing[1]}' is required", missing[1]) if missing else Refusal(complaint[:200], None)
