"""What a model's config and the operator's flags ask of the backend."""

from dataclasses import dataclass
from pathlib import Path

from despina.backend import ConfigError, Context, Error, InvalidArgument, suggest
from despina_huggingface.inspection import TASKS, TEXT_TASKS, plan_folder

_CHOICES = {
    "task": TASKS,
    "runtime": ("auto", "onnxruntime", "openvino", "pytorch"),
    "precision": ("fp32", "int8", "fp16", "bf16"),
}
_COUNTS = ("max_batch_tokens", "concurrent_batches", "max_audio_seconds")
# The first is what `auto` means for that precision.
_RUNTIMES = {"int8": ("onnxruntime",), "fp16": ("pytorch",), "bf16": ("pytorch", "openvino")}


@dataclass(frozen=True)
class Options:
    folder: Path
    task: str
    files: tuple[str, ...]
    runtime: str = "auto"
    precision: str = "fp32"
    trust_remote_code: bool = False
    gpu: int | None = None
    max_batch_tokens: int = 0
    """Like the next, 0 leaves it to the backend."""
    concurrent_batches: int = 0
    max_audio_seconds: int = 4 * 3600


def read_options(context: Context) -> Options:
    known = [*_CHOICES, *_COUNTS]
    for name, value in context.parameters.items():
        field = f"parameters[{name}]"
        if name not in known:
            hint = suggest(name, known) or f"; it has {', '.join(known)}"
            raise ConfigError(f"the huggingface backend has no parameter {name!r}{hint}", field)
        if name in _CHOICES and value not in _CHOICES[name]:
            raise ConfigError(f"parameter '{name}' is {value!r} but must be one of {', '.join(_CHOICES[name])}", field)
        if name in _COUNTS and context.parameter(name, 0) < 1:
            raise ConfigError(f"parameter '{name}' is {value!r} but must be 1 or more", field)
    trust = context.settings.get("trust-remote-code", "false").lower()
    if trust not in ("true", "false"):
        raise InvalidArgument(f"--backend-config trust-remote-code is {trust!r} but must be true or false")
    folder = context.file if context.file.is_dir() else context.file.parent
    try:
        plan = plan_folder(folder, task=context.parameter("task", ""), trust_remote_code=trust == "true")
    except Error as error:
        raise Error(f"{folder} cannot be served: {error.message}", error.code) from None
    gpu = context.device.index if context.device.kind == "GPU" else None
    precision = context.parameter("precision", "fp32")
    return Options(
        folder,
        plan.task,
        plan.files,
        _runtime(context.parameter("runtime", "auto"), precision, plan.task, gpu),
        precision,
        trust == "true",
        gpu,
        **{name: context.parameter(name, 0) for name in _COUNTS if name in context.parameters},
    )


def _runtime(runtime: str, precision: str, task: str, gpu: int | None) -> str:
    if allowed := _RUNTIMES.get(precision):
        if runtime not in ("auto", *allowed):
            message = f"precision {precision} needs runtime {' or '.join(allowed)}, not {runtime}"
            raise ConfigError(message, "parameters[precision]")
        runtime = allowed[0] if runtime == "auto" else runtime
    if task not in TEXT_TASKS and runtime not in ("auto", "pytorch"):
        raise ConfigError(f"{task} runs only on pytorch, in fp32, fp16 or bf16", "parameters")
    if precision == "fp16" and gpu is None:
        raise ConfigError("precision fp16 needs a GPU, and this instance is on the CPU", "parameters[precision]")
    if gpu is not None and (precision == "int8" or runtime == "openvino"):
        chosen = "precision int8" if precision == "int8" else "runtime openvino"
        raise ConfigError(f"{chosen} is for the CPU; add instance_group {{ kind: KIND_CPU }}", "parameters")
    return runtime
