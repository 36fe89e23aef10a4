"""A request's sampling options. They are checked here, since a value that overflows inside the engine would kill it."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

from despina.backend import InvalidArgument, suggest

Int = Annotated[int, msgspec.Meta(ge=-(2**31), lt=2**31)]
Seed = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
Bias = Annotated[float, msgspec.Meta(ge=-100, le=100)]
# The engine divides by it in FP32.
Penalty = Annotated[float, msgspec.Meta(ge=1e-6, le=1e6)]


class _Constraint(msgspec.Struct, forbid_unknown_fields=True):
    json: str | dict[str, Any] | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: str | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None


OPTIONS: dict[str, Any] = {
    **dict.fromkeys(("n", "top_k", "max_tokens", "min_tokens", "logprobs", "prompt_logprobs"), Int),
    **dict.fromkeys(("stream_interval", "thinking_token_budget", "truncate_prompt_tokens"), Int),
    **dict.fromkeys(("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty"), float),
    **dict.fromkeys(("ignore_eos", "include_stop_str_in_output", "detokenize", "add_special_tokens"), bool),
    **dict.fromkeys(("skip_special_tokens", "spaces_between_special_tokens", "skip_reading_prefix_cache"), bool),
    **dict.fromkeys(("stop_token_ids", "allowed_token_ids", "logprob_token_ids"), list[Int]),
    "repetition_penalty": Penalty,
    "seed": Seed,
    "stop": str | list[str],
    "bad_words": list[str],
    "logit_bias": dict[Int, Bias],
    "structured_outputs": _Constraint,
    "extra_args": dict[str, Any],
    "lora_name": str,
}
# A request parameter is a scalar, so these may come as JSON text.
_NESTED = {
    *("stop_token_ids", "allowed_token_ids", "logprob_token_ids", "bad_words", "logit_bias", "extra_args"),
    *("structured_outputs", "guided_decoding", "guided_choice"),
}
# vLLM's engine no longer has these. Each is accepted with the value that asks for nothing; for `best_of` that is `n`.
_GONE: dict[str, Any] = {"best_of": 1, "use_beam_search": False, "length_penalty": 1.0, "early_stopping": False}
_TOKENIZATION: set[str] = {"add_special_tokens", "truncate_prompt_tokens"}
_GUIDED = ("guided_json", "guided_regex", "guided_choice", "guided_grammar")


@dataclass(frozen=True)
class Sampling:
    params: SamplingParams
    adapter: str | None
    tokenization: dict[str, Any]


def parse_json(text: str, what: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.MsgspecError, RecursionError) as error:
        raise InvalidArgument(f"{what} is not valid JSON: {error}") from None


def read_sampling(given: Mapping[str, Any], stream: bool, warn: Callable[[str], None]) -> Sampling:
    options = {key: _typed(key, value, OPTIONS[key]) for key, value in _modern(given, warn).items()}
    adapter = options.pop("lora_name", None)
    tokenization = {key: options.pop(key) for key in _TOKENIZATION & options.keys()}
    if "structured_outputs" in options:
        options["structured_outputs"] = StructuredOutputsParams(**msgspec.structs.asdict(options["structured_outputs"]))
    if "max_tokens" in given and given["max_tokens"] is None:
        options["max_tokens"] = None  # To the end of the context, where leaving it out means 16.
    kind = RequestOutputKind.DELTA if stream else RequestOutputKind.FINAL_ONLY
    return Sampling(SamplingParams(**options, output_kind=kind, skip_clone=True), adapter, tokenization)


def _modern(given: Mapping[str, Any], warn: Callable[[str], None]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for key, value in given.items():
        if key in _NESTED and isinstance(value, str):
            value = parse_json(value, f"sampling option '{key}'")
        if key in _GONE:
            neutral = _typed("n", given.get("n") or 1, Int) if key == "best_of" else _GONE[key]
            if value is not None and _typed(key, value, type(neutral)) != neutral:
                raise InvalidArgument(
                    f"sampling option '{key}' is {json.dumps(value):.80}, but vLLM's engine no longer searches among "
                    f"completions; leave it out, or send {json.dumps(neutral)}"
                )
        elif key not in (*OPTIONS, *_GUIDED, "guided_decoding"):
            raise InvalidArgument(f"unknown sampling option {key!r:.80}{suggest(key, OPTIONS)}")
        elif value is not None:
            if key in _GUIDED:
                key, value = "structured_outputs", {key.removeprefix("guided_"): value}
            elif key == "guided_decoding" and isinstance(value, dict):
                if value.pop("backend", None):
                    warn("the 'backend' of guided_decoding is ignored: set structured_outputs_config in model.json")
                key = "structured_outputs"
            elif key == "guided_decoding":
                raise InvalidArgument("sampling option 'guided_decoding' must be an object")
            if key in options:
                raise InvalidArgument("the sampling options hold more than one constraint on the output")
            options[key] = value
    return options


def _typed(key: str, value: Any, kind: Any) -> Any:
    try:
        # Not strict, since Triton's sample client sends numbers as text.
        return msgspec.convert(value, kind, strict=False, str_keys=True)
    except msgspec.ValidationError as error:
        raise InvalidArgument(f"sampling option '{key}' is {json.dumps(value):.80}: {error}") from None
