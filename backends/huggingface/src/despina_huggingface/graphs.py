"""Runs an ONNX file on ONNX Runtime or OpenVINO."""

import functools
import os
import threading
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from despina.backend import Array, Unavailable
from despina_huggingface.encoder import Network
from despina_huggingface.recipe import NotCovered

CUDA = "CUDAExecutionProvider"


def import_onnxruntime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime


def output_names(task: str, offered: Collection[str]) -> list[str]:
    """The outputs that a task reads, by the names that Optimum gives them."""
    if task == "embedding":
        wanted = ["token_embeddings" if "token_embeddings" in offered else "last_hidden_state"]
    else:
        wanted = ["start_logits", "end_logits"] if task == "question-answering" else ["logits"]
    if not set(wanted) <= set(offered):
        raise NotCovered(f"it has an ONNX file without the output {wanted[0]}")
    return wanted


def _feed(inputs: dict[str, Array], names: list[str]) -> dict[str, Array]:
    """A file may take the type ids of a tokenizer that makes none."""
    return {name: inputs[name] if name in inputs else np.zeros_like(inputs["input_ids"]) for name in names}


def _joined(outputs: list[Array]) -> Array:
    return outputs[0] if len(outputs) == 1 else np.stack(outputs, axis=-1)


def on_onnxruntime(file: Path, task: str, threads: int, gpu: int | None = None) -> Network:
    """A batch runs on its caller's thread, and all batches share `threads - 1` helpers."""
    ort = import_onnxruntime()
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # Failures are raised too.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # A plan for each new shape would cost more than it saves.
    options.enable_mem_pattern = False
    providers: list[Any] = ["CPUExecutionProvider"]
    if gpu is not None:
        if CUDA not in ort.get_available_providers():
            raise Unavailable(
                "ONNX Runtime has no CUDA here; run: pip uninstall onnxruntime; pip install onnxruntime-gpu"
            )
        providers.insert(0, (CUDA, {"device_id": gpu, "use_tf32": 0}))
    else:
        # Without VNNI, an x86 processor would clip the sums of a file that its author has quantised.
        options.add_session_config_entry("session.x64quantprecision", "1")
    create = functools.partial(ort.InferenceSession, str(file), options, providers, enable_fallback=False)
    try:
        session = create()
    except Exception:
        # That setting fails for shared weights and for signed activations. Any other fault is raised again.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        session = create(disabled_optimizers=["Avx2WeightS8ToU8Transformer"])
    if gpu is not None and CUDA not in session.get_providers():
        raise Unavailable("ONNX Runtime could not start on the GPU; are the CUDA and cuDNN libraries installed?")
    names = [each.name for each in session.get_inputs()]
    if unknown := set(names) - {"input_ids", "attention_mask", "token_type_ids"}:
        raise NotCovered(f"it has an ONNX file that takes the input {min(unknown)}")
    outputs = output_names(task, [each.name for each in session.get_outputs()])
    return lambda inputs: _joined(session.run(outputs, _feed(inputs, names)))


def on_openvino(file: Path, task: str, precision: str, streams: int, threads: int) -> Network:
    os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
    import openvino

    settings = {
        "INFERENCE_PRECISION_HINT": "bf16" if precision == "bf16" else "f32",
        "NUM_STREAMS": str(streams),
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_CPU_PINNING": False,
    }
    compiled = openvino.Core().compile_model(str(file), "CPU", settings)
    names = [each.any_name for each in compiled.inputs]
    outputs = output_names(task, [name for each in compiled.outputs for name in each.names])
    own = threading.local()

    def run(inputs: dict[str, Array]) -> Array:
        if not hasattr(own, "request"):
            own.request = compiled.create_infer_request()
        # On one thread, `infer` hides a failure and leaves the outputs of the run before in place.
        own.request.start_async(_feed(inputs, names))
        own.request.wait()
        return _joined([own.request.get_tensor(name).data.copy() for name in outputs])

    return run
