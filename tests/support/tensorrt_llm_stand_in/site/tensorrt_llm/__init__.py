"""Stands in for TensorRT-LLM's LLM API, which needs a GPU. Its names and defaults are those of the library's reference.

Its model says what a prompt has between SAY< and >SAID, a token for each two bytes, or else what it was asked. After
HANG FOLDER it goes on until it is aborted, and leaves marks in that folder.
"""

from tensorrt_llm.llmapi.llm import LLM
from tensorrt_llm.sampling_params import SamplingParams

__all__ = ["LLM", "SamplingParams"]
