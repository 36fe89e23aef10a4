"""Follows the whole text convention. It says what its prompt has between SAY< and >SAID, or else what it was sent."""

import asyncio
import json
import re
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils

TOKEN_BYTES = 3


class TritonPythonModel:
    async def execute(self, requests):
        await asyncio.gather(*map(answer, requests))


async def answer(request):
    sender = request.get_response_sender()
    inputs = {tensor.name(): tensor.as_numpy().ravel().tolist() for tensor in request.inputs()}
    prompt, options = inputs["text_input"][0].decode(), json.loads(inputs["sampling_parameters"][0])
    prompt += "".join(map(chr, inputs.get("prompt_token_ids", ())))
    # Its tokenizer adds a token at the start, and cuts the rest at spaces.
    words = ["<s>", *re.findall(r" ?[^ ]+", prompt)]
    read = [{"1": {"logprob": -at or None, "decoded_token": word}} for at, word in enumerate(words)]
    about_prompt = {"prompt_text": prompt, "prompt_logprobs": json.dumps(read)}
    report = {"prompt": prompt, "options": options, "images": [image.decode() for image in inputs.get("image", ())]}
    script = re.findall(r"SAY<(.*?)>SAID", prompt, re.DOTALL)
    text = script[-1].encode() if script else json.dumps(report).encode()
    tokens = [text[at : at + TOKEN_BYTES] for at in range(0, len(text), TOKEN_BYTES)]
    limit = (script and options.get("max_tokens")) or len(tokens)

    def send(said, reason):
        positions = [
            {"1": {"logprob": -2, "decoded_token": token.decode()}, "2": {"logprob": -1, "decoded_token": "likelier"}}
            for token in (said if inputs["return_logprobs"][0] else ())
        ]
        outputs = {
            "text_output": np.array([b"".join(said)], object),
            "finish_reason": np.array([reason], object),
            "logprobs": np.array([json.dumps(positions).encode()], object),
            "num_input_tokens": np.array([len(prompt.split())], np.uint32),
            "num_output_tokens": np.array([len(said)], np.uint32),
        }
        while about_prompt:
            name, value = about_prompt.popitem()
            outputs[name] = np.array([value.encode()], object)
        sender.send(pb_utils.InferenceResponse([pb_utils.Tensor(*pair) for pair in outputs.items()]))

    def end(message=None, code=pb_utils.TritonError.INTERNAL):
        response = message and pb_utils.InferenceResponse(error=pb_utils.TritonError(message, code))
        sender.send(response, flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    if "REFUSE" in prompt:
        return end("This model's maximum context length is 8 tokens", pb_utils.TritonError.INVALID_ARG)
    if inputs["stream"][0]:
        for token in tokens[:limit]:
            send([token], b"None")
    if "CRASH" in prompt:
        return end("out of memory")
    if folder := re.search(r"HANG (\S+)", prompt):
        mark = Path(folder[1], f"{id(request)}.running")
        mark.touch()
        while not sender.is_cancelled():
            await asyncio.sleep(0.01)
        mark.rename(mark.with_suffix(".cancelled"))
        return end()
    send([] if inputs["stream"][0] else tokens[:limit], b"length" if limit < len(tokens) else b"stop")
    return end()
