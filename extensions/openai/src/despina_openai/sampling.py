"""From a request's fields to a model's sampling options."""

from typing import Any

from despina_openai.errors import Refusal
from despina_openai.schema import Generation, Object, ResponseFormat, Sampling
from despina_openai.target import Target

# Many clients spell out these defaults, which ask for nothing.
_NEUTRAL: Object = {
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "min_p", "min_tokens"), 0),
    **dict.fromkeys(("top_p", "repetition_penalty"), 1),
    "ignore_eos": False,
    "logit_bias": {},
    "stop_token_ids": [],
}
# To OpenAI a top_p of 0 means the likeliest token alone. vLLM refuses 0, and does that for a value just above.
_LEAST_TOP_P = 1e-6


class SamplingOptions:
    """What one request asks of its model. `stops` are left over for a model that cannot stop by itself."""

    def __init__(self, target: Target, request: Generation, default_length: int | None) -> None:
        if not target.generates:
            raise Refusal(
                f"model '{target.name}' does not generate text; "
                "one that does has the input 'text_input' and the output 'text_output'",
                "model",
            )
        self._target = target
        self.values: Object = {"lora_name": target.adapter} if target.adapter else {}
        self.stops: list[str] = []
        if ("sampling_parameters" in target.inputs or default_length is not None) and target.takes("max_tokens"):
            self.values["max_tokens"] = default_length
        self.values |= {name: it for name, it in target.dialect.defaults(default_length).items() if target.takes(name)}
        for name, value in target.properties.get("sampling_defaults", {}).items():
            if name != "max_tokens" or default_length is None:
                self.hint(name, value)
        for name in Sampling.__struct_fields__:
            value = getattr(request, name)
            if name == "stop":
                self._stop([value] if isinstance(value, str) else value)
            elif name == "top_p" and value == 0:
                self.demand(name, _LEAST_TOP_P, name)
            elif value is not None and (target.takes(name) or value != _NEUTRAL.get(name)):
                self.demand(name, value, name)
        if request.stream_options is not None:
            if not request.stream:
                raise Refusal("'stream_options' needs 'stream' to be true", "stream_options")
            if request.stream_options.include_obfuscation:
                raise Refusal("chunks are never obfuscated", "stream_options.include_obfuscation")
            if request.stream_options.include_usage:
                for name in ("num_input_tokens", "num_output_tokens"):
                    target.need_output(name, "stream_options.include_usage")

    def demand(self, name: str, value: Any, field: str) -> None:
        """Set an option that the request's `field` asks for, or refuse the request if the model cannot take it."""
        if not self._target.takes(name):
            raise Refusal(f"model '{self._target.name}' cannot honour '{field}': it takes no option '{name}'", field)
        self.values[name] = value

    def hint(self, name: str, value: Any) -> None:
        """Set an option that the client did not ask for, if the model is known to understand it."""
        if self._target.lists(name):
            self.values[name] = value

    def ask_logprobs(self, alternatives: int) -> None:
        self._target.need_output("logprobs", "logprobs")
        self.demand("logprobs", alternatives, "logprobs")

    def ask_prompt_logprobs(self, alternatives: int) -> None:
        self._target.need_output("prompt_logprobs", "echo")
        self.demand("prompt_logprobs", alternatives, "echo")

    def _stop(self, stops: list[str] | None) -> None:
        if stops and self._target.takes("stop"):
            self.values["stop"] = stops
        elif stops:
            self.stops = stops


def constraint(wanted: ResponseFormat | None) -> Object | None:
    if wanted is not None and (wanted.type == "json_schema") != (wanted.json_schema is not None):
        raise Refusal(
            "'response_format' must have a 'json_schema' if, and only if, that is its type", "response_format"
        )
    if wanted is None or wanted.type == "text":
        return None
    schema = None if wanted.json_schema is None else wanted.json_schema.schema
    return {"json": schema} if schema else {"json_object": True}
