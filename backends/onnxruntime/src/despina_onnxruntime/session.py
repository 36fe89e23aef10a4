"""Opens a model file on a device, or says why it cannot."""

import contextlib
import ctypes
import functools
import importlib
import re
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from despina.backend import Context, InvalidArgument, Unavailable
from despina.backend.cuda import wants_graphs
from despina_onnxruntime import locales, quantised
from despina_onnxruntime.failures import plain
from despina_onnxruntime.graph import Graph, read_graph
from despina_onnxruntime.options import TRAINING, run_options, session_options
from despina_onnxruntime.providers import TENSORRT, choose_providers
from despina_onnxruntime.runtime import CUDA, conflict, has_provider, ort
from despina_onnxruntime.scanning import weight_files
from despina_onnxruntime.stream import SessionStream, wants_stream

_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"


@dataclass(frozen=True)
class Session:
    """Any number of threads may run it at once."""

    runtime: Any
    run_options: Any
    file: Path
    graph: Graph | None
    """None if the file is in the runtime's own format."""
    captures: bool = False
    """Whether it can capture CUDA graphs."""
    stream: SessionStream | None = None
    """The one that it computes on, unless it has streams of its own."""


def shared_session(context: Context) -> Session:
    """The one session of this version on this device, which holds the weights for all of its instances."""
    gpu = context.device.index if context.device.kind == "GPU" else None
    return context.shared(("session", gpu), lambda: _open(context))


def _open(context: Context) -> Session:
    file = _model_file(context)
    options, per_run, providers = session_options(context), run_options(context), choose_providers(context)
    if CUDA in providers:
        _prepare_gpu(providers)
    capturing = _create_capturing(context, file, options, providers) if wants_graphs(context) else None
    if (stream := SessionStream(context.device.index) if wants_stream(context, providers) else None) is not None:
        providers[CUDA]["user_compute_stream"] = str(stream.handle)
    try:
        runtime = capturing or _create(context, file, options, list(providers.items()))
    except Exception as error:
        if stream is not None:
            stream.close()
        place = f" on GPU {context.device.index}" if CUDA in providers else ""
        unknown = "is not a registered function/op" in str(error)
        hint = "; name the library that has it in model_operations.op_library_filename" if unknown else ""
        if locales.MISSING in str(error):
            hint = "; install that locale, or convert the model with the locale C.UTF-8"
        raise InvalidArgument(f"ONNX Runtime cannot load {file}{place}: {plain(error)}{hint}") from None
    if stream is not None:
        weakref.finalize(runtime, stream.close).atexit = False
    # The runtime takes the text for weights if it is long enough.
    for weights in sorted(filter(Path.is_file, weight_files(file))):
        if weights.stat().st_size < 1024 and weights.read_bytes().startswith(b"version https://git-lfs"):
            raise InvalidArgument(f"{weights} is a Git LFS pointer, not the weights; run `git lfs pull`")
    runtime.disable_fallback()
    # A provider whose libraries are missing is dropped with only a line in the log.
    if dropped := [name for name in providers if name not in runtime.get_providers()]:
        raise Unavailable(f"ONNX Runtime could not start {dropped[0]}: {_why_dropped(dropped[0])}")
    graph = read_graph(file)
    _check_mode(context, file, graph)
    return Session(runtime, per_run, file, graph, capturing is not None, stream)


def _create_capturing(context: Context, file: Path, options: Any, providers: dict[str, dict[str, str]]) -> Any:
    """A session that can capture CUDA graphs, or None."""
    if not context.isolated:
        # `describe` asks for that, and comes here again in the new process.
        return None
    if TENSORRT in providers:
        context.logger.warning("no CUDA graph is captured with the tensorrt accelerator; the tensorrt backend can")
        return None
    try:
        capturing = providers | {CUDA: providers[CUDA] | {"enable_cuda_graph": "1"}}
        return _create(context, file, options, list(capturing.items()))
    except Exception as error:
        # Such as for control flow, or an operator that has no CUDA kernel.
        context.logger.warning("no CUDA graph is captured: %s", plain(error))
        return None


def _create(context: Context, file: Path, options: Any, providers: list[Any]) -> Any:
    """Tries again after each failure that has a remedy. No remedy is used twice."""
    model: str | bytes = str(file)
    rewrites: list[Callable[[bytes], bytes]] = []
    disabled: list[str] = []
    while True:
        try:
            # With fallback on, the runtime answers a provider's failure, at load or in a run, by moving to the CPU.
            return ort.InferenceSession(model, options, providers, enable_fallback=False, disabled_optimizers=disabled)
        except Exception as error:
            shares = quantised.blames_shared_weight(error)
            rewrite = None
            if locales.MISSING in str(error):
                rewrite = locales.with_built_in_locale
            elif shares:
                rewrite = quantised.with_unshared_weights
            if rewrite is not None and rewrite not in rewrites and read_graph(file) is not None:
                if isinstance(model, str):
                    options.add_session_config_entry(_WEIGHTS_FOLDER, str(file.parent))
                    model = file.read_bytes()
                if shares:
                    # Layers that share a dequantised weight then compute in floats, which do not clip either.
                    options.add_session_config_entry("session.disable_quant_qdq", "1")
                model = rewrite(model)
                rewrites.append(rewrite)
            elif not disabled and (shares or quantised.blames_signed_activations(error)):
                if shares:
                    context.logger.warning(
                        "this processor has no VNNI, and may clip the model's 8-bit sums, since a subgraph shares "
                        "a weight; quantise it with reduce_range=True"
                    )
                disabled.append(quantised.CONVERTER)
            else:
                raise


def _check_mode(context: Context, file: Path, graph: Graph | None) -> None:
    if context.parameter(TRAINING, False) or graph is None:
        return
    for node in graph.all_nodes():
        if node.training:
            raise InvalidArgument(
                f"{file} was exported in training mode, so its {node.operator} node gives other answers than the "
                f"trained model; call .eval() on the module before exporting it, or, if this is meant, set the "
                f"parameter {TRAINING} to true"
            )


def _model_file(context: Context) -> Path:
    if not context.file.is_dir():
        return context.file
    file = context.file / "model.onnx"
    if not file.is_file():
        raise InvalidArgument(f"{context.file} is a folder, so it must hold model.onnx beside the external weights")
    return file


def _prepare_gpu(providers: Iterable[str]) -> None:
    if not has_provider(CUDA):
        advice = conflict() or "replace the package onnxruntime with onnxruntime-gpu, or use KIND_CPU"
        raise Unavailable(f"the model has a GPU instance, but this build of ONNX Runtime has no CUDA support; {advice}")
    if missing := [name for name in providers if not has_provider(name)]:
        raise Unavailable(f"this build of ONNX Runtime has no {missing[0]}; remove that accelerator from the config")
    _load_cuda_libraries()
    if TENSORRT in providers:
        # The provider finds libraries that are loaded already, and importing this package loads pip's.
        with contextlib.suppress(ImportError):
            importlib.import_module("tensorrt_libs")


def _why_dropped(provider: str) -> str:
    """Repeats the runtime's attempt to load the provider, since it keeps the loader's message to its log."""
    name = provider.removesuffix("ExecutionProvider").lower()
    try:
        ctypes.CDLL(str(Path(ort.__file__).parent / "capi" / f"libonnxruntime_providers_{name}.so"))
    except OSError as error:
        if needed := re.search(r"lib(?:nvinfer|nvonnxparser)\w*\.so\.(\d+)", str(error)):
            cuda = str(getattr(ort, "cuda_version", "") or "12").partition(".")[0]
            return f"{error}; this build needs TensorRT {needed[1]}: pip install 'tensorrt-cu{cuda}=={needed[1]}.*'"
        return f"{error}; pip install 'onnxruntime-gpu[cuda,cudnn]' adds CUDA" if provider == CUDA else str(error)
    return "its reason is in the log"


@functools.cache
def _load_cuda_libraries() -> None:
    """Those that pip installed are not on the loader's path."""
    ort.preload_dlls()
