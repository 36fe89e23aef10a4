import asyncio
import dataclasses
import json
import os
import re
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

TOKEN_BYTES = 2
CONTEXT_TOKENS = 1000


@dataclasses.dataclass(slots=True)
class CompletionOutput:
    index: int
    text: str = ""
    cumulative_logprob: float | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    request_perf_metrics: object = None


class PreTrainedTokenizer:
    """Like Llama 3's, it puts its first token before every text, and so does its template."""

    chat_template = "{{ bos_token }}{% for it in messages %}{{ it.role }}: {{ it.content }}{{ eos_token }}{% endfor %}"
    special_tokens_map = {"bos_token": "<s>", "eos_token": "</s>", "additional_special_tokens": ["<x>"]}  # noqa: RUF012
    bos_token_id = 256

    def encode(self, text):
        return [self.bos_token_id, *text.encode()]


class LLM:
    def __init__(self, model, *, backend="pytorch", tensor_parallel_size=1, pipeline_parallel_size=1):
        self.tokenizer = SimpleNamespace(tokenizer=PreTrainedTokenizer())

    def generate_async(self, inputs, sampling_params=None, *, streaming=False):
        if len(inputs) > CONTEXT_TOKENS:
            raise ValueError(f"The sum of prompt length ({len(inputs)}) should not exceed max_num_tokens")
        return RequestOutput(inputs, sampling_params, streaming)

    def shutdown(self):
        print("The stand-in has shut down", flush=True)


class RequestOutput:
    def __init__(self, prompt, params, streaming):
        self.prompt, self.outputs, self.finished = prompt, [CompletionOutput(0)], False
        self._params, self._streaming, self._aborted = params, streaming, False

    def abort(self):
        self._aborted = True

    async def __aiter__(self):
        (output,) = self.outputs
        script = re.findall(r"SAY<(.*?)>SAID", self.prompt, re.DOTALL)
        whole = script[-1].encode() if script else self._report()
        limit = self._params.max_tokens * TOKEN_BYTES if script else len(whole)
        stops = [bytes(stop).decode() for stop in (() if self._params.stop is None else self._params.stop)]
        for end in range(TOKEN_BYTES, min(len(whole), limit) + TOKEN_BYTES, TOKEN_BYTES):
            output.text, output.cumulative_logprob = whole[:end].decode(errors="replace"), -end / TOKEN_BYTES / 2
            if stop := next((stop for stop in stops if stop in output.text), None):
                output.text, output.stop_reason = output.text.partition(stop)[0], stop
                break
            if self._streaming:
                yield self
        output.finish_reason = "length" if limit < len(whole) and not output.stop_reason else "stop"
        if folder := re.search(r"HANG (\S+?)(?:</s>|$)", self.prompt):
            (mark := Path(folder[1], f"{id(self)}.running")).touch()
            while not self._aborted:
                await asyncio.sleep(0.01)
            mark.rename(mark.with_suffix(".aborted"))
            output.finish_reason = "cancelled"
        if "TIMEOUT" in self.prompt:
            output.finish_reason = "timeout"
        if self._params.return_perf_metrics:
            output.request_perf_metrics = PERF_METRICS
        self.finished = True
        yield self

    def _report(self):
        given = {key: value for key, value in dataclasses.asdict(self._params).items() if value is not None}
        place = {"pid": os.getpid(), "gpus": os.environ.get("CUDA_VISIBLE_DEVICES")}
        return json.dumps({"prompt": self.prompt, **given, **place}).encode()


PERF_METRICS = SimpleNamespace(
    kv_cache_metrics=SimpleNamespace(
        num_reused_blocks=1,
        num_missed_blocks=3,
        num_new_allocated_blocks=4,
        num_total_allocated_blocks=5,
        kv_cache_hit_rate=0.25,
    ),
    timing_metrics=SimpleNamespace(
        arrival_time=timedelta(seconds=1),
        first_scheduled_time=timedelta(seconds=2),
        first_token_time=timedelta(seconds=3),
        last_token_time=timedelta(seconds=4),
    ),
    speculative_decoding=SimpleNamespace(acceptance_rate=0.5, total_accepted_draft_tokens=6, total_draft_tokens=12),
)
