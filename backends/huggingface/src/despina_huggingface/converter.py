"""The child process that fills one entry of the cache: a tokenizer, and an ONNX graph that has passed its checks."""

import contextlib
import dataclasses
import json
import shutil
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.numpy_helper
import safetensors

from despina.backend import Array
from despina_huggingface import agreement
from despina_huggingface.assembly import SENTENCE_TASKS, recipe_of, text_task
from despina_huggingface.conversion import GRAPH, REPORT, TOKENIZER, is_whole
from despina_huggingface.encoder import Encoder
from despina_huggingface.graphs import import_onnxruntime, on_onnxruntime
from despina_huggingface.inspection import ONNX_FILES, has_weights
from despina_huggingface.library import load_tokenizer
from despina_huggingface.options import Options
from despina_huggingface.packages import installed, pytorch_modules
from despina_huggingface.recipe import NotCovered, pools_first_token
from despina_huggingface.settings import Settings
from despina_huggingface.tasks.base import Task
from despina_huggingface.tokens import TextTokenizer

_LONG_ROWS = 2048
"""Past this, ONNX's attention takes gigabytes for one row, and PyTorch's does not."""


def fill_entry(options: Options, entry: Path) -> None:
    """The entry appears whole or not at all."""
    with tempfile.TemporaryDirectory(dir=entry.parent, prefix="unfinished-") as scratch:
        (result := Path(scratch, "result")).mkdir()
        try:
            with warnings.catch_warnings(action="ignore"):
                report = _Converter(options, Path(scratch)).convert(result)
        except NotCovered as refusal:
            report = {"refusal": str(refusal)}
        report["sizes"] = {file.name: file.stat().st_size for file in result.iterdir()}
        (result / REPORT).write_text(json.dumps(report))
        if not is_whole(entry):
            shutil.rmtree(entry, ignore_errors=True)
        with contextlib.suppress(OSError):
            result.rename(entry)


class _Converter:
    def __init__(self, options: Options, scratch: Path) -> None:
        self._options, self._scratch = options, scratch
        self._tokenizer: TextTokenizer = load_tokenizer(options, recipe_of(options))
        self._original: Any = None
        """The model of Transformers, if PyTorch is here to run it."""
        self._expected: list[Array] = []
        self._can_batch = True

    def convert(self, result: Path) -> dict[str, Any]:
        options = self._options
        if has_weights(name for name in options.files if "/" not in name) and installed(*pytorch_modules(options.task)):
            if options.runtime == "auto" and self._tokenizer.limit > _LONG_ROWS:
                raise NotCovered(f"it reads {self._tokenizer.limit} tokens, which take far less memory in PyTorch")
            self._load_original()
        graph, origin = self._first_that_agrees()
        if options.precision == "int8":
            graph, origin = self._quantize(graph), f"{origin}, and then quantized to int8"
        # Weights in a file of their own are mapped, so a word's embedding takes no memory until the word is used.
        onnx.save(onnx.load(graph), result / GRAPH, save_as_external_data=True, location="weights.bin")
        for file in result.iterdir():
            shutil.copymode(result / GRAPH, file)  # onnx keeps the weights from other users of the cache.
        (result / TOKENIZER).write_bytes(self._tokenizer.definition.encode())
        return {"origin": origin, "can_batch": self._can_batch, "tokenizer": dataclasses.asdict(self._tokenizer.facts)}

    def _load_original(self) -> None:
        from despina_huggingface import pytorch

        options = self._options
        # Plain attention exports as the few operators that the runtimes fuse.
        if options.task in SENTENCE_TASKS:
            whole = pytorch.load_sentence_model(options, attn_implementation="eager")
            self._original, self._expected = whole[0].auto_model, agreement.library_results(whole, options.task)
        else:
            self._original = pytorch.load_model(options, attn_implementation="eager")
            task = text_task(options, Encoder(self._tokenizer, pytorch.network_of(self._original), "pytorch"))
            self._expected = agreement.run_alone(task, agreement.sample_items(task, options.task))

    def _first_that_agrees(self) -> tuple[Path, str]:
        options = self._options
        sources: dict[str, Callable[[], Path]] = {}
        if self._original is not None and self._may_read_one_token():
            sources["an export that ends with only the first token"] = lambda: self._export(first_token_only=True)
        if own := next((name for name in ONNX_FILES if name in options.files), None):
            sources[own] = lambda: options.folder / own
        if self._original is not None:
            sources["an export to ONNX"] = lambda: self._export(first_token_only=False)
        faults: list[str] = []
        for name, make in sources.items():
            try:
                graph = make()
                return graph, f"{name}, {self._check(graph)}" + "".join(f", since {fault}" for fault in faults)
            except (OSError, MemoryError):
                raise
            except Exception as error:  # An exporter and a runtime raise many kinds, and PyTorch can still serve.
                faults.append(f"{name} cannot be used ({str(error).strip().partition(chr(10))[0][:300]})")
        raise NotCovered(f"it has no ONNX form: {'; '.join(faults)}")

    def _task(self, graph: Path) -> Task:
        network = on_onnxruntime(graph, self._options.task, threads=1)
        return text_task(self._options, Encoder(self._tokenizer, network, "onnxruntime"))

    def _check(self, graph: Path) -> str:
        """Says how the graph was checked, or raises."""
        task, name = self._task(graph), self._options.task
        results = agreement.run_alone(task, agreement.sample_items(task, name))
        self._can_batch = agreement.can_batch(task, name)
        if self._original is not None:
            if (found := agreement.difference(results, self._expected)) > agreement.TOLERANCE:
                raise NotCovered(f"its results differ from the original's by {found:.2g}")
            return f"which agrees with the original to {found:.1g}"
        weights = [self._options.folder / name for name in self._options.files if name.endswith(".safetensors")]
        if weights := [file for file in weights if file.parent == self._options.folder]:
            _check_weights(graph, weights, name)
            return f"which has the weights of {weights[0].name}"
        return "with no original to compare it with"

    def _export(self, first_token_only: bool) -> Path:
        from despina_huggingface.export import export

        graph = self._scratch / "exported.onnx"
        export(self._original, self._tokenizer, self._options.task, graph, first_token_only=first_token_only)
        return graph

    def _may_read_one_token(self) -> bool:
        if self._options.task == "embedding":
            return pools_first_token(Settings.of_folder(self._options.folder))
        return self._options.task in ("rerank", "text-classification", "zero-shot-classification")

    def _quantize(self, graph: Path) -> Path:
        import_onnxruntime()
        from onnxruntime.quantization import quantize_dynamic

        quantized = self._scratch / "int8.onnx"
        # Given a path, the quantizer would write beside it, in the model's folder.
        quantize_dynamic(
            onnx.load(graph),
            quantized,
            op_types_to_quantize=["MatMul"],
            per_channel=True,
            # Without VNNI, an x86 processor clips the sums of products of full 8-bit weights.
            reduce_range=True,
            use_external_data_format=True,
        )
        return quantized


def _check_weights(graph: Path, files: list[Path], task: str) -> None:
    """Finds a stale file without PyTorch: each of the original's tensors must begin as one of the graph's does."""
    starts: set[bytes] = set()
    for tensor in onnx.load(graph).graph.initializer:
        values = onnx.numpy_helper.to_array(tensor)
        starts.update(each.flat[:4].astype(np.float32).tobytes() for each in (values, values.T))
    for file in files:
        with safetensors.safe_open(file, "numpy") as stored:
            for name in stored.keys():  # noqa: SIM118 - it is no dict
                is_unused = name.startswith(("cls.", "lm_head.")) or (task == "embedding" and "pooler." in name)
                if is_unused or stored.get_slice(name).get_dtype() not in ("F32", "F16"):
                    continue
                if stored.get_tensor(name).flat[:4].astype(np.float32).tobytes() not in starts:
                    raise NotCovered(f"it does not have the weights {name} of {file.name}")


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    try:
        fill_entry(Options(**job | {"folder": Path(job["folder"]), "files": tuple(job["files"])}), Path(sys.argv[2]))
    except Exception as failure:
        sys.exit(" ".join(str(failure).split()) or type(failure).__name__)
