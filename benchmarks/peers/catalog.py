"""The four Python-model servers: how each is started, and which of its settings are tried."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from benchmarks.peers.tasks import Task

JSON, RAW, V2 = "JSON", "raw bytes", "V2 JSON"
_APPS = "benchmarks.peers.apps"


@dataclass(frozen=True)
class Choice:
    wire: str
    batch: int = 1
    wait_ms: int = 0
    remark: str = ""

    @property
    def label(self) -> str:
        batching = f"batches of {self.batch}" if self.batch > 1 else "unbatched"
        wait = f" within {self.wait_ms} ms" if self.wait_ms else ""
        return f"{self.wire}{self.remark}, {batching}{wait}"


@dataclass(frozen=True)
class Peer:
    name: str
    arguments: str
    """For its environment's Python."""
    choices: Callable[[Task], Sequence[Choice]]

    @property
    def package(self) -> str:
        return self.name.lower()


def _plain(task: Task) -> str:
    return RAW if task.raw else JSON


def _mosec(task: Task) -> list[Choice]:
    full = task.connections
    batchings = ((1, 0), (full // 4, 1), (full // 2, 1), (full, 1), (full // 2, 10), (full, 10))
    return [Choice(_plain(task), *batching) for batching in batchings]


def _litserve(task: Task) -> list[Choice]:
    full = task.connections
    return [Choice(_plain(task), *batching) for batching in ((1, 0), (full, 5), (full // 2, 50))]


def _mlserver(task: Task) -> list[Choice]:
    full = task.connections
    choices = [Choice(_plain(task), remark=" to a custom endpoint")]
    # An image is far too slow as JSON.
    if task.name != "image":
        choices.append(Choice(V2))
    # Only V2 requests are batched, and only if all have one shape.
    if not task.raw:
        choices += [Choice(V2, full, 1), Choice(V2, full // 2, 50)]
    return choices


def _bentoml(task: Task) -> list[Choice]:
    choices = [Choice(RAW, remark=" to a mounted app") if task.raw else Choice(JSON)]
    # It chooses its own wait, and batches only the arguments of an API, all of one shape.
    return choices if task.raw else [*choices, Choice(JSON, task.connections)]


PEERS = (
    Peer(
        "Mosec", f"-m {_APPS}.mosec_app --address=127.0.0.1 --port={{port}} --log-level=error --timeout=30000", _mosec
    ),
    Peer("MLServer", f"-m {_APPS}.mlserver_app {{port}}", _mlserver),
    Peer("LitServe", f"-m {_APPS}.litserve_app {{port}}", _litserve),
    Peer("BentoML", f"-m bentoml serve {_APPS}.bentoml_app:Service --host=127.0.0.1 --port={{port}}", _bentoml),
)
