"""How large each model's answers are expected to be, so that they can count before they are made."""

import collections
import math
from collections.abc import Mapping
from typing import Any

from despina.base.datatypes import BY_CONFIG_NAME
from despina.base.records import Request, Response

SMALL_ANSWER = 16 << 10
"""An answer of up to this many bytes counts only once it is made."""

TEXT_FACTOR = 4
"""Roughly how much more an answer takes when it is written as JSON."""

_RECENT = 3
_ENVELOPE = 1 << 10  # Requests may differ by this much for their protocol alone.
_SAMPLE = 256  # Strings of a tensor that are measured.


class AnswerSizes:
    """What is known of one model's answers: the sizes that its config fixes, and those of its last few."""

    def __init__(self) -> None:
        self.config_asked_at: float | None = None
        self.recharge_after = 0.0
        """Before this time the model's open requests are not charged anew, since that looks at all requests."""
        self._fixed: dict[str, int] = {}
        """The bytes of each output of a fixed size, for one row."""
        self._max_rows = 0
        self._recent: collections.deque[tuple[int, int]] = collections.deque(maxlen=_RECENT)
        """The bytes of each answer and of its request."""

    def read_config(self, config: Mapping[str, Any]) -> None:
        self._max_rows = config["max_batch_size"]
        self._fixed = {
            output["name"]: math.prod(output["dims"]) * BY_CONFIG_NAME[output["data_type"]].dtype.itemsize
            for output in config["output"]
            if -1 not in output["dims"]
        }

    def note(self, answer_size: int, request_size: int) -> None:
        self._recent.append((answer_size, request_size))

    def note_unseen(self) -> None:
        """Small answers have gone by without being noted."""
        self._recent.extend([(0, 0)] * _RECENT)

    @property
    def are_small(self) -> bool:
        largest = max((size for size, _ in self._recent), default=math.inf)
        return max(largest, sum(self._fixed.values()) * max(self._max_rows, 1)) <= SMALL_ANSWER

    @property
    def typical(self) -> tuple[int, int]:
        """The sizes of a recent answer and its request. It is the median, so that one odd answer refuses nobody."""
        return sorted(self._recent)[(len(self._recent) - 1) // 2] if self._recent else (0, 0)

    def expected(self, request: Request | None, request_size: int) -> int:
        """The bytes of the answer. With no `request`, the least that the config's sizes can come to."""
        answer, asked_with = self.typical
        # Where answers grow with their requests, a small request need not pay for a large one's.
        if 2 * (request_size + _ENVELOPE) < asked_with:
            answer = answer * (request_size + _ENVELOPE) // asked_with
        if request is None:
            return max(answer, min(self._fixed.values(), default=0))
        fixed = sum(self._fixed.get(name, 0) for name in request.outputs or self._fixed)
        return max(answer, fixed * min(_rows(request), max(self._max_rows, 1)))


def _rows(request: Request) -> int:
    shapes = [tensor.shape for tensor in request.inputs.values()]
    if request.shared_memory is not None:
        shapes += [shape for _, shape, _ in request.shared_memory.inputs.values()]
    return int(shapes[0][0]) if shapes and shapes[0] else 1


def shared_input_size(request: Request) -> int:
    """The bytes that will be copied from the client's shared memory."""
    if request.shared_memory is None:
        return 0
    return sum(size for _, _, (_, _, size) in request.shared_memory.inputs.values())


def answer_size(response: Response) -> int:
    size = 0
    for tensor in response.outputs.values():
        size += math.prod(tensor.shape) * tensor.dtype.itemsize
        if tensor.dtype.hasobject and tensor.size:
            sample = tensor.flat[:: -(-tensor.size // _SAMPLE)]
            size += sum(map(len, sample)) * tensor.size // len(sample)
    return size
