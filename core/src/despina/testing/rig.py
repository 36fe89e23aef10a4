"""One server in explicit mode, and the steps that the conformance tests are made of."""

import itertools
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2
from tritonclient.utils import InferenceServerException

from despina.testing.models import write_model
from despina.testing.process import ServerProcess
from despina.testing.protocols import PROTOCOLS, Question, ask, http_client
from despina.testing.sample import SampleModel, check_answer


def parse_config(sample: SampleModel) -> Any:
    return text_format.Parse(sample.config, model_config_pb2.ModelConfig())


class Rig:
    """Writes, loads, asks and unloads models on one server. `Conformance` has one for each class of tests."""

    def __init__(self, server: ServerProcess, repository: Path, backend: str, kind: str) -> None:
        self.server = server
        self._repository = repository
        self._backend = backend
        self._kind = kind
        self._numbers = itertools.count()
        self._written: set[str] = set()

    def config(self, sample: SampleModel, hosting: str = "", instances: int = 1) -> Any:
        """The sample's config as a message to edit, with no dynamic batching."""
        config = parse_config(sample)
        config.ClearField("name")
        config.ClearField("dynamic_batching")
        config.backend = self._backend
        # The sample's own group may carry what the backend needs, such as optimisation profiles.
        del config.instance_group[1:]
        group = config.instance_group[0] if config.instance_group else config.instance_group.add()
        group.kind, group.count = self._kind, instances
        if hosting:
            config.parameters["despina.hosting"].string_value = hosting
        return config

    def write(self, files: Mapping[str, str | bytes | Path], config: Any, name: str = "") -> str:
        """Lay out a model, under a new name unless it replaces one. An empty config leaves the file out."""
        name = name or f"sample{next(self._numbers)}"
        shutil.rmtree(self._repository / name, ignore_errors=True)
        write_model(self._repository, name, text_format.MessageToString(config) or None, files)
        self._written.add(name)
        return name

    def serve(self, sample: SampleModel, config: Any = None) -> str:
        name = self.write(sample.files, self.config(sample) if config is None else config)
        self.call("load_model", name)
        return name

    def keep_worker(self, sample: SampleModel) -> None:
        """Serve a model to the end, so that a worker which models share imports the backend's runtime only once."""
        name = self.write(sample.files, self.config(sample))
        self._written.remove(name)
        self.call("load_model", name)

    def damage(self, name: str, change: Callable[[bytes], bytes]) -> None:
        paths = [path for path in (self._repository / name).glob("[0-9]*/**/*") if path.is_file()]
        assert paths, "the sample has no file in a version folder"
        for path in paths:
            content = change(path.read_bytes())
            path.chmod(0o644)  # A copy of a read-only source is read-only too.
            path.write_bytes(content)

    def call(self, method: str, *arguments: Any) -> Any:
        with http_client(self.server) as client:
            return getattr(client, method)(*arguments)

    def refusal(self, name: str) -> str | None:
        """Load a model, and return the server's error if it has one. A lost connection is not a refusal."""
        try:
            self.call("load_model", name)
        except InferenceServerException as error:
            return str(error.message())
        return None

    def unload(self, name: str) -> None:
        self.call("unload_model", name)
        wait_until(lambda: not self.states(name) & {"READY", "UNLOADING"}, f"model '{name}' to unload")

    def states(self, name: str) -> set[str]:
        return {row.get("state", "") for row in self.call("get_model_repository_index") if row["name"] == name}

    def clear(self) -> None:
        while self._written:
            name = self._written.pop()
            self.unload(name)
            shutil.rmtree(self._repository / name)

    def processes(self) -> set[psutil.Process]:
        return set(psutil.Process(self.server.process.pid).children())

    def check(self, name: str, sample: SampleModel, *outputs: str) -> None:
        """Send each of the sample's requests alone, over each protocol."""
        assert sample.requests, "the sample has no requests"
        for protocol, request in itertools.product(PROTOCOLS, sample.requests):
            self.check_together(name, sample, protocol, [(request, outputs)])

    def check_together(self, name: str, sample: SampleModel, protocol: str, questions: Sequence[Question]) -> None:
        for (request, outputs), answer in zip(questions, ask(self.server, protocol, name, questions), strict=True):
            check_answer(sample, request, answer, *outputs)

    def executions(self, name: str) -> int:
        return int(self.call("get_inference_statistics", name)["model_stats"][0]["execution_count"])


def wait_until(condition: Callable[[], bool], what: str) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, f"waited a minute for {what}"
        time.sleep(0.01)
