"""Packages compiled by AOTInductor."""

import contextlib
import json
import platform
import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from despina.backend import Array, ConfigError, Context, InvalidArgument, Unsupported
from despina.backend.cuda import wants_graphs
from despina_pytorch import training, trees
from despina_pytorch.contracts import Contract, check_sizes, evaluate, read_contracts, solve
from despina_pytorch.exported import argument_slot
from despina_pytorch.hosting import PACKAGE_FOLDER
from despina_pytorch.naming import Slot, result_slot
from despina_pytorch.program import Program
from despina_pytorch.tensors import DATATYPES, datatype

_CPU_FLAGS = {"AVX2": "avx2", "AVX512": "avx512f", "AVX512_VNNI": "avx512_vnni", "AMX_TILE": "amx_tile"}
_WITHOUT_WEIGHTS = re.compile(r"AOTInductorModelBase\(\d+,\s*\d+,\s*[1-9]\d*,[^{]*false\) \{")


class Package(Program):
    may_fault_gpu = False

    def __init__(self, context: Context, file: Path, device: torch.device | None) -> None:
        self._file = file
        self._name, self._source, metadata = _read(file)
        if _WITHOUT_WEIGHTS.search(self._source):
            raise Unsupported(f"{file} keeps its weights apart; compile it with aot_inductor.package_constants_in_so")
        _check_machine(file, metadata)
        self.training_operator = training.in_compiled(self._source)
        self._sized_by_values = re.search(r"\bu\d+\b", self._source) is not None
        if self._sized_by_values:
            self.objection = self.hazard = "the size of one of its tensors depends on the inputs' values"
        self._device = _place(context, metadata["AOTI_DEVICE_KEY"], device)
        if wants_graphs(context) and context.isolated:
            # Runners that threads share ask CUDA whether the last run has ended, which is illegal during a capture.
            self._runner = self._open(1, single_threaded=True)
        else:
            self._runner = self._open(sum(max(1, group["count"]) for group in context.config["instance_group"]) or 1)
        arguments, self._results = map(trees.spec_paths, self._runner.get_call_spec())
        self._contracts = read_contracts(self._source)
        self._names: dict[int, str] = {}
        self.outputs = [result_slot(path) for path in self._results]
        if not self._contracts:
            context.logger.warning("%s does not say what inputs it takes, so only the config's dims guard it", file)
            self.inputs = [argument_slot(path, None, None) for path in arguments]
            return
        forms = [(datatype(one.dtype, f"input {index}"), one.shape) for index, one in enumerate(self._contracts)]
        if len(arguments) == len(forms):
            self.inputs = [argument_slot(path, *form) for path, form in zip(arguments, forms, strict=True)]
        else:
            # Some arguments were no tensors, and the package does not say which.
            self.inputs = [Slot((), "", *form) for form in forms]
        firsts = [bounds for contract in self._contracts for bounds in contract.bounds[:1]]
        self.batch_limit = min((int(most) for least, most in firsts if least < most < 2**31), default=None)

    def _open(self, runners: int, *, single_threaded: bool = False) -> Any:
        # `aoti_load_package` would run a C++ compiler to learn what the processor can do.
        index = -1 if self._device.index is None else self._device.index
        return torch._C._aoti.AOTIModelPackageLoader(str(self._file), self._name, single_threaded, runners, index)

    def convert(self, index: int, name: str, value: torch.Tensor | Array) -> Any:
        assert isinstance(value, torch.Tensor)
        self._names[index] = name
        return value.to(self._device)

    def __call__(self, values: Mapping[int, Any]) -> Sequence[tuple[trees.Path, Any]]:
        tensors = [values[index] for index in range(len(self.inputs))]
        if self._contracts:
            check_sizes(self._contracts, [self._names[i] for i in range(len(tensors))], [one.shape for one in tensors])
            tensors = [contract.lay_out(tensor) for contract, tensor in zip(self._contracts, tensors, strict=True)]
        return list(zip(self._results, self._runner.run(tensors), strict=True))

    def probe_outputs(self) -> list[Slot]:
        """The package does not declare its outputs, so run a spare copy on two sizes of input and look."""
        if not self._contracts:
            raise ConfigError("the package does not describe its tensors, so the config must list them all", "output")
        runner = self._open(1)
        try:
            runs = [runner.run(self._ones(size)) for size in (2, 3)]
        except (RuntimeError, InvalidArgument) as error:
            message = f"the package failed on made-up inputs, so the config must describe its outputs: {error}"
            raise ConfigError(message, "output") from None
        slots = []
        for path, first, second in zip(self._results, *runs, strict=True):
            if first is None or first.dtype not in DATATYPES:
                slots.append(Slot((trees.spell("RESULT", path),), optional=True))
                continue
            sizes = zip(first.shape, second.shape, strict=True)
            # With a size that depends on values, two runs that agree prove nothing.
            shape = tuple(one if one == other and not self._sized_by_values else -1 for one, other in sizes)
            slots.append(result_slot(path, DATATYPES[first.dtype], shape))
        return slots

    def _ones(self, size: int) -> list[torch.Tensor]:
        def sizes(contract: Contract) -> list[int]:
            return [int(min(max(least, 2) + size - 2, most)) for least, most in contract.bounds]

        pairs = [pair for one in self._contracts for pair in zip(one.formulas, sizes(one), strict=False)]
        symbols = {formula: value for formula, value in pairs if formula.isidentifier()}
        for formula, value in pairs:
            symbols |= solve(formula, value, symbols)
        shapes = [
            [evaluate(formula, symbols) or free for formula, free in zip(one.formulas, sizes(one), strict=False)]
            or sizes(one)
            for one in self._contracts
        ]
        check_sizes(self._contracts, [f"INPUT__{index}" for index in range(len(shapes))], shapes)
        return [
            contract.lay_out(torch.ones(shape, dtype=contract.dtype, device=self._device))
            for contract, shape in zip(self._contracts, shapes, strict=True)
        ]


def _read(file: Path) -> tuple[str, str, dict[str, str]]:
    """The name, the source and the metadata of the model in a package."""
    with zipfile.ZipFile(file) as archive:
        members = [name for name in archive.namelist() if PACKAGE_FOLDER in name]
        models = sorted({name.partition(PACKAGE_FOLDER)[2].partition("/")[0] for name in members} - {""})
        if "model" not in models and len(models) != 1:
            raise InvalidArgument(f"{file} holds the models {', '.join(models)}, but none named 'model'")
        model = "model" if "model" in models else models[0]
        members = [name for name in members if f"{PACKAGE_FOLDER}{model}/" in name]
        source = b"".join(archive.read(name) for name in members if name.endswith("wrapper.cpp"))
        metadata = [json.loads(archive.read(name)) for name in members if name.endswith("metadata.json")]
    if not metadata or not any(name.endswith(".so") for name in members):
        raise InvalidArgument(f"{file} holds no compiled model; make it with torch._inductor.aoti_compile_and_package")
    return model, source.decode(errors="replace"), metadata[0]


def _check_machine(file: Path, metadata: Mapping[str, str]) -> None:
    """An instruction that the processor lacks would end the process."""
    machine = metadata.get("AOTI_MACHINE", platform.machine())
    lacking = [] if machine == platform.machine() else [machine]
    if metadata["AOTI_DEVICE_KEY"] == "cpu" and not lacking:
        with contextlib.suppress(OSError):
            flags = set(Path("/proc/cpuinfo").read_text().split())
            wanted = metadata.get("AOTI_CPU_ISA", "").split()
            lacking = [name for name in wanted if name in _CPU_FLAGS and _CPU_FLAGS[name] not in flags]
    if lacking:
        raise Unsupported(f"{file} was compiled for a processor with {' and '.join(lacking)}; compile it for this one")


def _place(context: Context, compiled_for: str, device: torch.device | None) -> torch.device:
    if compiled_for == "cpu":
        if device is not None and device.type != "cpu":
            context.logger.warning("the package was compiled for the CPU and runs there; use KIND_CPU")
        return torch.device("cpu")
    if compiled_for != "cuda" or not torch.cuda.is_available() or (device is not None and device.type != "cuda"):
        message = f"the package was compiled for device '{compiled_for}', which this instance does not have"
        raise ConfigError(message, "instance_group")
    return device or torch.device("cuda", 0)
