"""Large tensors cross between processes in shared memory, which must go back to the system after a burst."""

import contextlib
import re
from pathlib import Path

import numpy as np
import psutil
import pytest
from support.triton import wait_until
from tritonclient.utils import InferenceServerException

from despina.testing import ServerProcess, write_model
from despina.testing.protocols import ask

CONFIG = 'input { name: "x" data_type: TYPE_INT32 dims: -1 } output { name: "y" data_type: TYPE_INT32 dims: -1 }'
KEEPER = """
import numpy as np
import triton_python_backend_utils as pb

class TritonPythonModel:
    first = None

    def execute(self, requests):
        x = requests[0].inputs()[0].as_numpy()
        if self.first is None:
            self.first = x
        return [pb.InferenceResponse([pb.Tensor("y", x if len(x) else self.first)])]
"""


def shared_megabytes(server):
    """The most that one process maps."""
    root = psutil.Process(server.process.pid)
    texts = [Path(f"/proc/{each.pid}/status").read_text() for each in (root, *root.children(recursive=True))]
    return max(int(size) for text in texts for size in re.findall(r"RssShmem:\s+(\d+)", text)) >> 10


@pytest.mark.parametrize("frontends", [1, 2])
def test_a_burst_goes_back_but_not_what_the_model_keeps(tmp_path, frontends):
    def echo(x):
        return ask(server, "http", "keeper", [({"x": x}, ())])[0]["y"]

    write_model(tmp_path, "keeper", CONFIG, {"1/model.py": KEEPER})
    kept, large = np.arange(2 << 20, dtype=np.int32), -np.arange(15 << 20, dtype=np.int32)
    with ServerProcess(tmp_path, f"--frontends={frontends}") as server:
        echo(kept)
        for _ in range(2):
            np.testing.assert_array_equal(echo(large), large)
            assert shared_megabytes(server) > 100
            wait_until(lambda: shared_megabytes(server) <= 32)
        np.testing.assert_array_equal(echo(kept[:0]), kept)


@pytest.mark.parametrize(
    ("execute", "fails"),
    [
        ("def execute(self, requests): raise ValueError('no')", True),
        ("def execute(self, requests): raise pb.TritonModelException('no')", True),
        ("def execute(self, requests): return []", True),
        ("async def execute(self, requests): raise ValueError('no')", True),
        ("async def execute(self, requests): return [pb.InferenceResponse([pb.Tensor('y', np.int32([1]))])]", False),
    ],
    ids=["raises", "raises Triton's exception", "too few responses", "async raises", "async answers"],
)
def test_a_batch_that_has_ended_keeps_no_input(tmp_path, execute, fails):
    """An idle worker never runs the collector, so a reference cycle would hold the input for good."""
    source = f"import numpy as np, triton_python_backend_utils as pb\nclass TritonPythonModel:\n    {execute}\n"
    write_model(tmp_path, "model", CONFIG, {"1/model.py": source})
    with ServerProcess(tmp_path) as server:
        with pytest.raises(InferenceServerException) if fails else contextlib.nullcontext():
            ask(server, "http", "model", [({"x": np.ones(15 << 20, np.int32)}, ())])
        assert shared_megabytes(server) >= 60
        wait_until(lambda: shared_megabytes(server) <= 8, timeout=20)
