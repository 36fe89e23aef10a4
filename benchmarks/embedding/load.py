"""load.c, through the module `tritonserver`. It takes the same arguments and the same lines."""

import collections
import sys
import time
from typing import Any

import numpy as np
import psutil
import tritonserver


def main(repository: str, backends: str, name: str, samples: str, width: str, concurrency: str) -> None:
    rows = np.fromfile(samples, np.float32).reshape(-1, 2, 1, int(width))
    server = tritonserver.Server(model_repository=repository, backend_directory=backends).start()
    model = server.model(name)
    waiting: collections.deque[tuple[tritonserver.ResponseIterator, Any]] = collections.deque()

    def check_oldest() -> None:
        responses, right = waiting.popleft()
        if not np.abs(np.from_dlpack(next(responses).outputs["y"]) - right).max() < 1e-3:
            sys.exit("a wrong answer")

    for line in sys.stdin:
        most, seconds = map(float, line.split())
        sent, started = 0, time.monotonic()
        while sent < most and time.monotonic() - started < seconds:
            if len(waiting) == int(concurrency):
                check_oldest()
            x, right = rows[sent % len(rows)]
            waiting.append((model.infer(inputs={"x": x}, request_id=str(sent)), right))
            sent += 1
        while waiting:
            check_oldest()
        print(sent, time.monotonic() - started, psutil.Process().memory_info().rss, flush=True)
    server.stop()


if __name__ == "__main__":
    main(*sys.argv[1:])
