from dataclasses import dataclass


@dataclass(slots=True, kw_only=True)
class SamplingParams:
    max_tokens: int = 32
    stop: str | list[str] | None = None
    n: int = 1
    best_of: int | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    temperature: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    exclude_input_from_output: bool = True
    return_perf_metrics: bool = False

    def __post_init__(self):
        if self.top_k is not None and self.top_k < 0:
            raise ValueError(f"require top_k >= 0, got top_k={self.top_k}")
