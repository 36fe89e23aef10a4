"""Finds the model file, tells its format by its content, and loads it."""

import contextlib
import ctypes
import importlib
import pickle
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path

import torch

from despina.backend import ConfigError, Context, Error, InvalidArgument, Unavailable
from despina_pytorch import aoti, training
from despina_pytorch.exported import Exported
from despina_pytorch.failures import plain
from despina_pytorch.hosting import PACKAGE_FOLDER
from despina_pytorch.naming import configured
from despina_pytorch.program import Program
from despina_pytorch.source import Source
from despina_pytorch.torchscript import Script

SCRIPT, EXPORT, PACKAGE, SOURCE, PICKLE = "TorchScript", "torch.export", "AOTInductor", "model.py", "torch.save"

# Importing one of these registers the operators or the result classes that a file may name.
_LIBRARY = re.compile(
    r"\b(torchvision|torchaudio|torch_tensorrt)(?=::|\.)|\b(?:transformers|diffusers)(?:\.[a-z_]\w*)+"
)
_UNKNOWN_OPERATOR = re.compile(r"Unknown builtin op|failed to resolve \S+ to an operator|Could not find schema for")


def torch_device(context: Context) -> torch.device | None:
    """None leaves the placement to the model."""
    if context.device.kind == "GPU" and not torch.cuda.is_available():
        reason = "finds no usable CUDA driver" if torch.version.cuda else "was built without CUDA"
        raise Unavailable(f"the model has a GPU instance, but PyTorch {torch.__version__} {reason}; use KIND_CPU")
    if context.device.kind == "MODEL":
        return None
    return torch.device("cuda", context.device.index) if context.device.kind == "GPU" else torch.device("cpu")


def locate(context: Context) -> tuple[Path, str]:
    """The file to load, and its format."""
    runtime, file = context.config.get("runtime", ""), context.file
    if runtime not in ("", "model.py", "libtriton_pytorch.so"):
        raise ConfigError(f"runtime is '{runtime}', but the PyTorch backend knows only 'model.py'", "runtime")
    source, package = file.with_name("model.py"), file.with_name("model.pt2")
    if file.name == "model.pt" and context.config["platform"] == "torch_aoti" and package.exists():
        file = package
    if file.suffix == ".py":
        return file, SOURCE
    if runtime == "model.py" and source.exists():
        return source, SOURCE
    kind = _format(file)
    if kind == PICKLE and file.name == "model.pt" and source.exists():
        return source, SOURCE
    if kind == PICKLE:
        raise InvalidArgument(
            f"{file} was written by torch.save, so it holds weights but no program; write it with torch.jit.save or "
            "torch.export.save, or keep it as model.pt beside a model.py that defines the module"
        )
    return file, kind


def _format(file: Path) -> str:
    try:
        with zipfile.ZipFile(file) as archive:
            members = archive.namelist()
    except (zipfile.BadZipFile, IsADirectoryError):
        start = b"" if file.is_dir() else _start(file)
        if start.startswith(pickle.PROTO + b"\x02\x8a\x0a"):
            return PICKLE
        raise InvalidArgument(f"{file} is not a PyTorch archive; was a copy or a download cut short?") from None
    marks = {
        PACKAGE: PACKAGE_FOLDER,
        SCRIPT: r"/constants\.pkl$",
        EXPORT: r"(^|/)(models/.*|serialized_exported_program)\.json$",
        PICKLE: r"/data\.pkl$",
    }
    for kind, mark in marks.items():
        if any(re.search(mark, name) for name in members):
            return kind
    raise InvalidArgument(f"{file} is a ZIP archive, but not one that PyTorch wrote")


def _start(file: Path) -> bytes:
    with file.open("rb") as stream:
        return stream.read(32)


class Original:
    """The first copy of a model on a device. `describe` reads it, and then the first instance runs it."""

    def __init__(self, context: Context) -> None:
        self.program = load(context)
        operator = self.program.training_operator
        if operator and not context.parameter(training.ALLOW, False):
            raise InvalidArgument(
                f"{locate(context)[0]} was saved in training mode, so its {operator} operator gives other answers "
                "than the trained model; call .eval() on the module before tracing or exporting it, or, if this is "
                f"meant, set the parameter {training.ALLOW} to true"
            )
        self._unclaimed: Iterator[Program] = iter([self.program])

    @classmethod
    def of(cls, context: Context) -> "Original":
        return context.shared(("original", context.device), lambda: cls(context))

    def for_instance(self, context: Context) -> Program:
        """A module may keep state in its buffers, so by default instances share only its parameters."""
        chosen = "ENABLE_WEIGHT_SHARING" in context.parameters
        # A compiled package cannot be taken apart, so it is shared whole unless it serves sequences.
        whole = self.program.module is None and "sequence_batching" not in context.config
        if context.parameter("ENABLE_WEIGHT_SHARING", whole):
            return self.program
        program = next(self._unclaimed, None) or load(context)
        if not chosen and program is not self.program:
            program.adopt_parameters(self.program)
        return program


def load(context: Context) -> Program:
    file, kind = locate(context)
    device = torch_device(context)
    _load_operators(context)
    names = list(configured(context.config, "input"))
    imported: set[str] = set()
    while True:
        try:
            if kind == SCRIPT:
                return Script(file, device, names, keep_mode=context.parameter(training.ALLOW, False))
            if kind == SOURCE:
                return Source(context, file, device, names)
            return Exported(file, device) if kind == EXPORT else aoti.Package(context, file, device)
        except Error:
            raise
        except Exception as error:
            library = _LIBRARY.search(f"{error} {error.__cause__}") if kind != SOURCE else None
            hint = f"; it may need {library[0].partition('.')[0]} installed" if library else ""
            if not library and _UNKNOWN_OPERATOR.search(str(error)):
                hint = "; name the library that has it in model_operations.op_library_filename"
            if library and library[0] not in imported:
                imported.add(library[0])
                with contextlib.suppress(Exception):
                    importlib.import_module(library[0])
                    continue
            raise InvalidArgument(f"PyTorch {torch.__version__} cannot load {file}: {plain(error)}{hint}") from None


def _load_operators(context: Context) -> None:
    for library in context.operator_libraries:
        try:
            # `torch.ops.load_library` would look for a bare name in the working directory, not on the loader's path.
            ctypes.CDLL(library)
        except OSError as error:
            message = f"operator library '{library}' cannot be loaded: {error}"
            raise ConfigError(message, "model_operations.op_library_filename") from None
