"""The conformance kit: a pytest base class that holds a backend to what every backend promises."""

import contextlib
import dataclasses
import itertools
import random
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import pytest
from tritonclient.utils import InferenceServerException

from despina.base.datatypes import BY_NAME, Array, datatype_of
from despina.base.errors import suggest
from despina.base.shapes import fits
from despina.testing.process import ServerProcess
from despina.testing.protocols import PROTOCOLS, ask
from despina.testing.rig import Rig, parse_config, wait_until
from despina.testing.sample import SampleModel, edge_values, on_wire

# Each test argument, and the capabilities that it ranges over.
_RANGES = {
    "datatype": tuple(BY_NAME),
    "hosting": ("thread", "process"),
    "contradiction": ("output_name_check", "output_datatype_check", "output_shape_check"),
}
# Every other capability has a test named after it. These also have a method that supplies their model.
_SUPPLIERS = {
    "variable_shapes": "variable_shape_model",
    "output_subsets": "multi_output_model",
    "auto_complete": "auto_complete_model",
}
_SINGLES = (*_SUPPLIERS, "batching", "no_batching", "input_check")
CAPABILITIES = (*_SINGLES, *itertools.chain(*_RANGES.values()))

_DAMAGE: dict[str, Callable[[bytes], bytes]] = {
    "replaced by noise": lambda content: random.Random(0).randbytes(512),
    "cut short": lambda content: content[: len(content) // 3],
}


class Conformance:
    """Subclass it as `Test...`, set `backend`, and write the methods that supply models. One server runs them all."""

    backend: ClassVar[str]
    kind: ClassVar[str] = "KIND_CPU"
    lacks: ClassVar[Mapping[str, str]] = {}
    """The capabilities that the backend does not have, each with the reason."""

    def model(self, folder: Path) -> SampleModel:
        """Any model, with a full config. Unless `batching` is lacking, its requests fit together in one batch."""
        raise NotImplementedError("write model()")

    def datatype_model(self, folder: Path, datatype: str, values: Array) -> SampleModel:
        """A model that takes or returns this datatype. Send it `values`, of shape [2, 4], if it can take them."""
        raise _undeclared("datatype_model", datatype)

    def variable_shape_model(self, folder: Path) -> SampleModel:
        """A model whose requests differ in more than their batch size."""
        raise _undeclared("variable_shape_model", "variable_shapes")

    def multi_output_model(self, folder: Path) -> SampleModel:
        """A model with two outputs or more."""
        raise _undeclared("multi_output_model", "output_subsets")

    def auto_complete_model(self, folder: Path) -> SampleModel:
        """A model whose config lists no tensors. By default, `model` with no config file."""
        return dataclasses.replace(self.model(folder), config="")

    def server(self, repository: Path, *flags: str) -> ServerProcess:
        """The server, not yet started. Override it to add flags or environment variables."""
        return ServerProcess(repository, *flags)

    # The suite.

    def test_answers(self, hosting: str) -> None:
        rig, sample = self._rig, self._sample("model")
        before = rig.processes()
        name = rig.serve(sample, rig.config(sample, hosting))
        rig.check(name, sample)
        assert hosting == "thread" or rig.processes() - before, "the model did not get a process of its own"

    def test_datatype(self, datatype: str) -> None:
        sample = self._datatype_sample(datatype)
        config = parse_config(sample)
        used = {_type_name(tensor) for tensor in [*config.input, *config.output]}
        assert BY_NAME[datatype].config_name in used, f"datatype_model() gave a model with no {datatype} tensor"
        self._rig.check(self._rig.serve(sample), sample)

    def test_batching(self) -> None:
        rig, sample = self._rig, self._sample("model")
        config = rig.config(sample)
        rows = sum(len(next(iter(request.values()))) for request in sample.requests)
        assert len(sample.requests) > 1, "model() needs two requests or more"
        assert rows <= config.max_batch_size, f"the {rows} rows of model()'s requests exceed its max_batch_size"
        # The batch leaves when it is whole, so nothing depends on timing.
        config.dynamic_batching.preferred_batch_size.append(rows)
        config.dynamic_batching.max_queue_delay_microseconds = 20_000_000
        name = rig.serve(sample, config)
        for protocol in PROTOCOLS:
            rig.check_together(name, sample, protocol, [(request, ()) for request in sample.requests])
        assert rig.executions(name) == len(PROTOCOLS), "the requests did not share a batch; do their shapes differ?"

    def test_no_batching(self) -> None:
        rig, sample = self._rig, self._sample("model")
        config = rig.config(sample)
        if config.max_batch_size > 0:
            config.max_batch_size = 0
            for tensor in [*config.input, *config.output]:
                tensor.dims.insert(0, -1)
                if tensor.HasField("reshape"):
                    tensor.reshape.shape.insert(0, -1)
        rig.check(rig.serve(sample, config), sample)

    def test_variable_shapes(self) -> None:
        rig, sample = self._rig, self._sample("variable_shape_model")
        first = 1 if parse_config(sample).max_batch_size > 0 else 0
        shapes = {tuple(array.shape[first:] for array in on_wire(request).values()) for request in sample.requests}
        assert len(shapes) > 1, "variable_shape_model() needs requests of different shapes"
        # The second protocol returns to the first shape, which finds buffers that only grow or only shrink.
        rig.check(rig.serve(sample), sample)

    def test_output_subsets(self) -> None:
        rig, sample = self._rig, self._sample("multi_output_model")
        outputs = [tensor.name for tensor in parse_config(sample).output]
        assert len(outputs) > 1, "multi_output_model() needs two outputs or more"
        name = rig.serve(sample)
        for subset in [*([output] for output in outputs), outputs[::-1], []]:
            rig.check(name, sample, *subset)

    def test_auto_complete(self) -> None:
        rig, sample = self._rig, self._sample("auto_complete_model")
        config = parse_config(sample)
        assert not config.input and not config.output, "auto_complete_model()'s config must list no tensors"
        name = rig.serve(sample, config)
        served_by = rig.call("get_model_config", name)["backend"]
        assert served_by == self.backend, f"the model went to backend '{served_by}'; name yours in the sample's config"
        rig.check(name, sample)
        metadata = rig.call("get_model_metadata", name)
        inputs = on_wire(sample.requests[0])
        for side, tensors in {"inputs": inputs, "outputs": on_wire(sample.reference(inputs))}.items():
            listed = {entry["name"]: entry for entry in metadata[side]}
            for key, array in tensors.items():
                entry = listed[key]
                right = entry["datatype"] == datatype_of(array.dtype) and fits(array.shape, tuple(entry["shape"]))
                assert right, f"the metadata says {entry}, but that tensor is {array.dtype} {list(array.shape)}"

    def test_instances(self, hosting: str) -> None:
        rig, sample = self._rig, self._sample("model")
        questions = list(itertools.islice(itertools.cycle((request, ()) for request in sample.requests), 24))
        # What can run as threads of the server must also run as threads of a worker.
        for each in ("thread", "shared") if hosting == "thread" else (hosting,):
            name = rig.serve(sample, rig.config(sample, each, instances=2))
            for protocol in PROTOCOLS:
                rig.check_together(name, sample, protocol, questions)

    def test_load_and_unload(self, hosting: str) -> None:
        rig, sample = self._rig, self._sample("model")
        before = rig.processes()
        name = rig.serve(sample, rig.config(sample, hosting))
        rig.check(name, sample)
        rig.unload(name)
        for protocol in PROTOCOLS:
            with pytest.raises(InferenceServerException, match="Request for unknown model"):
                rig.check_together(name, sample, protocol, [(sample.requests[0], ())])
        if hosting == "process":
            wait_until(lambda: rig.processes() <= before, "the model's process to end")
        # Another model at the same path finds whatever was remembered by name.
        other = self._datatype_sample(next(datatype for datatype in BY_NAME if datatype not in self.lacks))
        rig.call("load_model", rig.write(other.files, rig.config(other, hosting), name))
        rig.check(name, other)

    def test_overwritten_files(self, hosting: str) -> None:
        """Nothing that is done to a loaded model's files changes its answers, even once its worker has restarted."""
        rig, sample = self._rig, self._sample("model")
        before = rig.processes()
        name = rig.serve(sample, rig.config(sample, hosting))
        for change in _DAMAGE.values():
            rig.damage(name, change)
            rig.check(name, sample)
        if hosting == "process":
            workers = rig.processes() - before
            for worker in workers:
                worker.kill()
            wait_until(lambda: bool(rig.processes() - before - workers), "another worker to start")
            wait_until(lambda: rig.call("is_model_ready", name), "that worker to load the model")
            rig.check(name, sample)

    def test_corrupt_file(self, hosting: str) -> None:
        rig, sample = self._rig, self._sample("model")
        config = rig.config(sample, hosting)
        name = rig.write(sample.files, config)
        for how, change in _DAMAGE.items():
            rig.damage(name, change)
            assert rig.refusal(name), f"the model loaded although its files were {how}"
            assert not rig.call("is_model_ready", name), "the model is ready although it failed to load"
            rig.write(sample.files, config, name)
        rig.call("load_model", name)
        rig.check(name, sample)

    def test_contradiction(self, contradiction: str) -> None:
        """A config that is wrong about an output is refused, at load or else at each request, by the output's name."""
        rig, sample = self._rig, self._sample("model")
        config = rig.config(sample)
        output = config.output[0]
        if contradiction == "output_name_check":
            output.name = "misnamed"
        elif contradiction == "output_datatype_check":
            output.data_type = "TYPE_INT16" if _type_name(output) == "TYPE_BOOL" else "TYPE_BOOL"
        else:
            _add_dimension(output)
        name = rig.write(sample.files, config)
        error = rig.refusal(name)
        if error is None:
            try:
                ask(rig.server, "http", name, [(sample.requests[0], [output.name])])
            except InferenceServerException as failure:
                error = failure.message()
        assert error is not None, f"the model answered although its config is wrong about output '{output.name}'"
        assert output.name in error, f"the error does not name output '{output.name}': {error}"

    def test_input_check(self) -> None:
        """A config that is wrong about an input's shape is refused at load, since no request could then be right."""
        rig, sample = self._rig, self._sample("model")
        config = rig.config(sample)
        tensor = config.input[0]
        _add_dimension(tensor)
        error = rig.refusal(rig.write(sample.files, config))
        assert error is not None, f"the model loaded although its config is wrong about input '{tensor.name}'"
        assert tensor.name in error, f"the error does not name input '{tensor.name}': {error}"

    def test_declared_lack(self, lack: str) -> None:
        """Stands in for the tests that a declaration removes, so that each shows in the report."""
        assert lack in CAPABILITIES, f"'{lack}' is not a capability{suggest(lack, CAPABILITIES)}"
        assert self.lacks[lack].strip(), f"say why the backend lacks '{lack}'"
        if supplier := _SUPPLIERS.get(lack):
            supplied = getattr(type(self), supplier) is not getattr(Conformance, supplier)
            assert not supplied, f"'{lack}' is declared lacking, yet {supplier}() supplies a model for it"

    # What pytest calls.

    _rig: ClassVar[Rig]
    _root: ClassVar[Path]
    _samples: ClassVar[dict[tuple[str, ...], SampleModel]]
    _cleanup: ClassVar[contextlib.ExitStack]

    def __init_subclass__(cls) -> None:
        # A test of what the backend lacks is set to None, which pytest does not collect. It would show as skipped.
        for name, test in vars(Conformance).items():
            if name.startswith("test_"):
                arguments = test.__code__.co_varnames[1 : test.__code__.co_argcount]
                lacking = name.removeprefix("test_") in cls.lacks or not all(map(cls._cases, arguments))
                if lacking or (getattr(cls, name) is None and name not in vars(cls)):
                    setattr(cls, name, None if lacking else test)

    @classmethod
    def _cases(cls, argument: str) -> list[str]:
        if argument == "lack":
            return list(cls.lacks)
        return [case for case in _RANGES[argument] if case not in cls.lacks]

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if hasattr(Conformance, metafunc.function.__name__):
            for argument in {"lack", *_RANGES} & set(metafunc.fixturenames):
                metafunc.parametrize(argument, self._cases(argument))

    @classmethod
    def setup_class(cls) -> None:
        with contextlib.ExitStack() as stack:
            cls._root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="despina-conformance-")))
            cls._samples = {}
            repository = cls._root / "models"
            repository.mkdir()
            flags = ("--model-control-mode=explicit", "--backend-config=default-max-batch-size=64")
            server = stack.enter_context(cls().server(repository, *flags, "--max-shared-workers=1"))
            cls._rig = Rig(server, repository, cls.backend, cls.kind)
            # If this model is faulty, the tests that use it say how.
            with contextlib.suppress(Exception):
                cls._rig.keep_worker(cls()._sample("model"))
            cls._cleanup = stack.pop_all()

    @classmethod
    def teardown_class(cls) -> None:
        with cls._cleanup:
            status = cls._rig.server.stop()
            assert status == 0, f"the server exited with status {status}:\n{cls._rig.server.log[-4000:]}"

    def setup_method(self) -> None:
        self._log_start = len(self._rig.server.log)

    def teardown_method(self) -> None:
        print(self._rig.server.log[self._log_start :])
        self._rig.clear()

    def _sample(self, supplier: str, datatype: str = "") -> SampleModel:
        if (key := (supplier, datatype)) not in self._samples:
            extra = (datatype, edge_values(datatype)) if datatype else ()
            self._samples[key] = getattr(self, supplier)(Path(tempfile.mkdtemp(dir=self._root)), *extra)
        return self._samples[key]

    def _datatype_sample(self, datatype: str) -> SampleModel:
        return self._sample("datatype_model", datatype)


def _undeclared(supplier: str, capability: str) -> Exception:
    return NotImplementedError(f"write {supplier}(), or give the reason in `lacks` under '{capability}'")


def _type_name(tensor: Any) -> str:
    return str(tensor.DESCRIPTOR.fields_by_name["data_type"].enum_type.values_by_number[tensor.data_type].name)


def _add_dimension(tensor: Any) -> None:
    tensor.dims.append(7)
    if tensor.HasField("reshape"):
        tensor.reshape.shape.append(7)
